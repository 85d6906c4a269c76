import shardmill
from captions import synthetic
from shardmill.kinds.captions import preprocess, slice_clips
from shardmill.kinds.captions.plotting import draw
from shardmill.kinds.captions.settings import LimitSettings


def test_a_video_and_its_recurrent_slice_show_the_same_clips_and_rows(corpus, tmp_path):
    limits = {"max_v_len": 10, "max_t_len": 7}
    slice_clips(corpus / "videos", tmp_path / "clips", vocab=corpus / "words.json", recurrent=True, jobs=1, **limits)
    for path, settings in [(corpus / "videos", LimitSettings(**limits)), (tmp_path / "clips", LimitSettings())]:
        (panel,) = draw(shardmill.open(path), 0, settings).axes
        assert [(bar.get_x(), round(bar.get_width(), 6)) for bar in panel.patches] == [(1, 3), (4.2, 14.8), (2, 1)]
        assert panel.texts[1].get_text() == "Fry the onion, then add the stock  [3 words cut]"
        assert [line[0, 0] for line in panel.collections[1].get_segments()] == [4, 6, 8, 10, 12.5, 14.5, 16.5, 19]


def test_the_corpus_is_drawn_against_its_limits(corpus):
    settings = LimitSettings(max_t_len=7, max_v_len=10, max_n_sen=2, min_word_count=1)
    figure = draw(shardmill.open(corpus / "videos"), None, settings)
    assert [panel.get_legend().get_texts()[0].get_text() for panel in figure.axes] == [
        "limit 5: 2 of 8 over",
        "limit 8: 2 of 8 over",
        "limit 2: 1 of 4 over",
        "count above 1: 5 of 16 words",
    ]


def test_a_sentence_that_looks_like_markup_is_drawn_as_text(tmp_path):
    annotations = {"v": {"timestamps": [[2, 1]], "sentences": ["$\\nonsense{$ \x1b[1m 炒"]}}
    synthetic.write_coot(tmp_path / "coot.h5", {"v": 1})
    preprocess(synthetic.write_json(tmp_path / "a.json", annotations), tmp_path / "videos", coot=tmp_path / "coot.h5")
    picture = shardmill.plot(tmp_path / "videos", sample="v", out=tmp_path / "v.svg").read_text(encoding="utf-8")
    assert "nonsense{" in picture
    assert "\x1b" not in picture
