"""What is left of a URL when it is printed or stored."""

import pytest

from videodit.core.errors import redact_urls


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("https://h/a.tar?X-Amz-Signature=S%2F&Expires=1", "https://h/a.tar"),
        ("https://h/a.tar?S", "https://h/a.tar"),
        ("https://me:p@ss@h:80/a@b.tar", "https://h:80/a@b.tar"),
        ("s3://KEY:S@bucket/a.tar?versionId=S", "s3://bucket/a.tar"),
        ("https://h/my clips.tar?sig=S", "https://h/my clips.tar"),
        ("https://h/a?parts=a,b,c&sig=S", "https://h/a"),
        ("https://h/a?next=https://i/b&sig=S", "https://h/a"),
        ("https://h/a?sig=S,/clips,https://h/b?sig=S", "https://h/a,/clips,https://h/b"),
        ("https://h/a?sig=S,s3://b/shard-?.tar", "https://h/a,s3://b/shard-?.tar"),
        ("https://h/{0..3}.tar?sig={S,S}&e=1", "https://h/{0..3}.tar"),
        ("https://h/{a.tar?sig=S,b.tar?sig=S}", "https://h/{a.tar,b.tar}"),
        ("zip://*.mp4::https://h/a?sig=S::s3://K:S@b/c", "zip://*.mp4::https://h/a::s3://b/c"),
        ("https://h/a?sig=S: gone (url='https://h/a?sig=S')", "https://h/a: gone (url='https://h/a')"),
        ('{"a":"https://h/a?sig=S","b":"why?"}', '{"a":"https://h/a","b":"why?"}'),
    ],
)  # fmt: skip
def test_a_url_loses_its_query_and_its_user(text, redacted):
    assert redact_urls(text) == redacted


@pytest.mark.parametrize(
    "text",
    ["hf://gpt2@main/a.tar", "gs://b/shard-0?.tar", "/clips/a.mp4?x=1", "is it https://h? or a@b"],
)
def test_revisions_globs_paths_and_sentences_stay(text):
    assert redact_urls(text) == text


def test_nested_settings_keep_their_shape():
    settings = {"data": {"train": ["https://h/a?sig=S"], "size": (1, None)}}
    assert redact_urls(settings) == {"data": {"train": ["https://h/a"], "size": (1, None)}}
