"""Run a command on the null GPUs."""

import os
import sys

from __init__ import environment

os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
