import pyarrow as pa

from bronx_gnn.graph.categories import category_codes


def test_a_category_is_found_however_it_is_typed_and_no_other_is_taken_for_it():
    known = ["inc", "ул", "café", "-3", "1.5", "2", "."]
    same = {"Inc.": 0, "УЛ.": 1, "CAFE\u0301.": 2, "-3.00": 3, "1.5": 4, "２": 5, ".": 6, None: -1}
    others = ["inc..", "3", "1.50", "2.", "2.01", ""]
    assert category_codes(pa.array(list(same)), known).tolist() == list(same.values())
    assert set(category_codes(pa.array(others), known)) == {-1}
