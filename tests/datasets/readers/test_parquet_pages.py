"""Arrow writes the files, in each of its forms."""

import itertools
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embodia.datasets.readers import parquet_pages


def made_up(chance):
    """Noise, repeats near and far, duplicates, empty values and nulls."""
    pieces = [chance.randbytes(chance.choice([1, 3, 70, 3000, 70_000])) for _ in range(12)]
    files = [
        b"".join(chance.choices(pieces, k=chance.randrange(4))) * chance.choice([1, 3]) for _ in range(60)
    ]
    return chance.choices([*files, b"ab" * 5000, None], k=90)


@pytest.mark.parametrize(
    ("compression", "version", "dictionary"),
    list(itertools.product(["snappy", "none"], ["1.0", "2.0"], [True, False])),
)
def test_values_are_as_they_were_written(tmp_path, compression, version, dictionary):
    files = made_up(random.Random(f"{compression}{version}{dictionary}"))
    required = pa.field("required", pa.binary(), nullable=False)
    table = pa.table({"bare": files, "image": [{"bytes": file} if file != b"" else None for file in files]})
    table = table.append_column(required, [[file or b"" for file in files]])
    options = {"compression": compression, "data_page_version": version, "use_dictionary": dictionary}
    pq.write_table(table, tmp_path / "a.parquet", 50, write_batch_size=16, **options)
    file = pq.ParquetFile(tmp_path / "a.parquet")
    for column, expected in enumerate([files, [f or None for f in files], [f or b"" for f in files]]):
        with (tmp_path / "a.parquet").open("rb") as stream:
            assert parquet_pages.can_read(file, 0, column)
            read = [value for group in (0, 1) for value in parquet_pages.values(stream, file, group, column)]
        assert read == expected


def test_other_forms_are_left_to_arrow(tmp_path):
    pq.write_table(pa.table({"image": [b"a"]}), tmp_path / "a.parquet", compression="zstd")
    assert not parquet_pages.can_read(pq.ParquetFile(tmp_path / "a.parquet"), 0, 0)
