"""SkyPilot's own parser reads docker/skypilot.yaml. Run it where `skypilot` is installed."""

import os
import subprocess
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as home:  # no credentials, and no usage reports
    os.environ |= {"HOME": home, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    import sky
    import yaml

    content = yaml.safe_load((Path(__file__).parents[2] / "docker/skypilot.yaml").read_text())
    task = sky.Task.from_yaml_config(content, env_overrides=[("RUN", "s3://bucket/run")])
    (resources,) = task.resources
    assert resources.use_spot and resources.job_recovery["recover_on_exit_codes"] == [75]

    (program := Path(home, "slotstack-venv/bin/slotstack")).parent.mkdir(parents=True)
    program.symlink_to("/bin/echo")
    for run, expected in [
        ("s3://bucket/run", "train delta_236m run.dir=s3://bucket/run\n"),
        ("runs/a", ""),
    ]:
        environment = os.environ | task.envs | {"RUN": run}
        result = subprocess.run(
            ["bash", "-c", task.run], env=environment, capture_output=True, text=True
        )
        assert (result.stdout, result.returncode) == (expected, 0 if expected else 2)
print("SkyPilot accepts the job")
