from bench import records
from comex_fast.io.files import read_json


def case(name, median, ratio):
    return {"case": name, "median": median, "ratio": ratio, "least_seconds": 0.001, "limit": "FLOP"}


def test_the_docs_show_the_recorded_results():
    assert records.PAGE.read_text() == records.current_page()


def test_a_record_replaces_its_own_groups_and_reaches_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "RESULTS", tmp_path)
    machine = {"hardware": "A card"}
    records.record(machine, {"whole step": [case("baseline", 1.0, 1.0)], "sinkhorn, small": [case("old", 9.0, 1.0)]})
    cases = [case("official-style", 0.012, 1.0), case("POT", 0.006, 2.0), case("Triton", 0.004, 3.0)]
    records.record(machine, {"sinkhorn, small": cases})

    assert list(read_json(tmp_path / "a-card.json")["benchmarks"]) == ["whole step", "sinkhorn, small"]
    (row,) = (line for line in records.current_page().splitlines() if line.startswith("| sinkhorn"))
    assert [cell.strip() for cell in row.split("|")[2:-1]] == ["12", "", "", "3.00", "POT 2.00", "25% of FLOP"]
