import shutil

import ops_report


def test_the_page_shows_the_stored_results(tmp_path):
    original = ops_report.DOCS / "benchmarks.md"
    page = shutil.copy(original, tmp_path / "page.md")
    for path in ops_report.RESULTS.glob("ops-*.json"):
        ops_report.write_summary(path.stem.removeprefix("ops-"), page)
    assert page.read_text() == original.read_text()
