import pytest

CELL = """
import logging, time
from loopfold.command import showing_log
from loopfold.progress import progress

for title in "first", "<second>":
    with showing_log({quiet}), progress(title, quiet={quiet}) as report:
        for step in range(70):
            report(step / 70, f"step {{step}}")
            logging.getLogger("loopfold").info("a score")
            time.sleep(0.01)
"""


def test_a_notebook_cell_gets_one_bar_that_updates_in_place():
    nbclient = pytest.importorskip("nbclient")
    from nbformat.v4 import new_code_cell, new_notebook

    updates = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/html"])
            return super().process_message(message, cell, index)

    cells = [new_code_cell(CELL.format(quiet=quiet)) for quiet in (False, True)]
    shown, quiet = Client(new_notebook(cells=cells)).execute().cells
    assert [output["data"]["text/html"] for output in shown.outputs] == [""] and not quiet.outputs
    assert any(html.startswith('&lt;second&gt; <progress value="0.') for html in updates)
    assert len(updates) < 70 and any(html.endswith("a score") for html in updates)
