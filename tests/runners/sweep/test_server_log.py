import os
import time
from contextlib import closing

from quantledger.runners.sweep.server_log import ServerLog


def opened():
    return closing(ServerLog(lambda text: text.replace("open-sesame", "<key>")))


def test_a_line_is_passed_on_while_the_server_runs(capsys):
    with opened() as log:
        os.write(log.sink, b"last words\n")
        logged, deadline = "", time.monotonic() + 60
        while not logged and time.monotonic() < deadline:
            time.sleep(0.01)
            logged = capsys.readouterr().err
        assert logged == "last words\n"


def test_a_line_that_comes_in_pieces_is_scanned_and_redacted_whole(capsys):
    with opened() as log:
        for piece in (b"Loading mo", b"del with open-", b"sesame\noffloaded 2/", b"3 layers\n"):
            os.write(log.sink, piece)
            log.catch_up()
        assert (log.loads, log.partial_offload) == (1, "only 2 of 3 layers were offloaded")
    assert capsys.readouterr().err.startswith("Loading model with <key>\n")


def test_an_endless_line_is_not_held_back(capsys):
    with opened() as log:
        os.write(log.sink, b"open-sesame" * 100_000)
        log.catch_up()
        early = capsys.readouterr().err
        assert len(early) > 300_000
    assert early + capsys.readouterr().err == "<key>" * 100_000
