"""A pipeline's finished ingest stage is mended, and kept although today's would choose another card."""

from embodia.datasets.readers.aloha import AlohaReader
from tests.datasets.helpers import contents, video_of
from tests.stages.ingest_again import as_first_release

NO_SUITE = "eval=null"


def test_a_run_stays_on_the_data_set_of_an_earlier_release(job, monkeypatch, capsys):
    usual_card = AlohaReader.usual_card
    without_card = [NO_SUITE, "data.line.card=null", "train.set.policy.robot={canvas: [32, 32]}"]
    with monkeypatch.context() as patch:
        patch.setattr(AlohaReader, "usual_card", lambda *given: usual_card(*given).overridden({"fps": 20}))
        job.run(*without_card)
    as_first_release(job.out / "ingest")
    before = contents(job.out)
    video_of(job.out / "ingest", "cam_high").write_bytes(b"damaged")
    assert job.ran(*without_card, unsure=True) == []
    assert contents(job.out) == before
    assert f"delete {job.out / 'ingest'} and run the pipeline again" in capsys.readouterr().err
