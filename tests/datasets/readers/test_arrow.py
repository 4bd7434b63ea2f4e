"""These tests read files of pictures back from Parquet, in each of the forms that Arrow writes."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embodia.datasets.readers import arrow
from embodia.platform.storage import Source


def made_up_files(rng):
    """Return noise, repeats near and far, duplicates, empty values and nulls."""
    pieces = [rng.randbytes(rng.choice([1, 3, 70, 3000, 70_000])) for _ in range(12)]
    files = [b"".join(rng.choices(pieces, k=rng.randrange(4))) * rng.choice([1, 3]) for _ in range(60)]
    return rng.choices([*files, b"ab" * 5000, None], k=90)


@pytest.mark.parametrize("compression", ["snappy", "none", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [True, False])
def test_values_are_as_they_were_written(tmp_path, compression, version, dictionary):
    files = made_up_files(random.Random(f"{compression}{version}{dictionary}"))
    required = pa.field("required", pa.binary(), nullable=False)
    images = [{"path": "a.png", "bytes": file} if file != b"" else None for file in files]
    table = pa.table({"bare": files, "image": images})
    table = table.append_column(required, [[file or b"" for file in files]])
    options = {"compression": compression, "data_page_version": version, "use_dictionary": dictionary}
    pq.write_table(table, tmp_path / "a.parquet", 50, write_batch_size=16, **options)
    expected = {
        "bare": files,
        "image.bytes": [file or None for file in files],
        "required": [file or b"" for file in files],
    }
    with arrow.open_parquet(Source(tmp_path), "a.parquet") as parquet:
        for leaf_path, values in expected.items():
            for read in (arrow.read_column, arrow.stream_column):
                assert [*read(parquet, 0, leaf_path), *read(parquet, 1, leaf_path)] == values
