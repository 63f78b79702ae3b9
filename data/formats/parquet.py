"""Parquet files whose row groups are read one at a time, by range, and checked."""

from typing import Any

import pyarrow.parquet as pq


def writer(out: Any, schema: Any, compression: str) -> Any:
    return pq.ParquetWriter(
        out,
        schema,
        compression=compression,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )


def reader(file: Any, footer: Any, buffer_size: int = 0) -> Any:
    return pq.ParquetFile(
        file,
        metadata=footer,
        buffer_size=buffer_size,
        pre_buffer=False,
        page_checksum_verification=True,
    )
