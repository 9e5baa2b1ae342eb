import json
import logging

import pytest

from cluster_api.logs import JsonFormatter, TextFormatter, log_request

FORGED = 'x\n2030-01-01 router ERROR forged\r\x1b[2J\u2028\u202e" outcome=stop é'


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.INFO)
    logging.getLogger("any").info("%s left", FORGED)
    log_request("ended", FORGED, seconds=0.123456, tokens=0, error="", first=None)
    return list(caplog.records)


def test_a_client_cannot_forge_a_text_line_or_a_field(records):
    plain, request = map(TextFormatter().format, records)
    assert plain.isprintable() and plain.endswith("é left")
    assert request.endswith(f" ended request_id={json.dumps(FORGED)} seconds=0.1235 tokens=0")


def test_a_json_record_is_one_line_that_keeps_the_text(records):
    lines = "\n".join(map(JsonFormatter().format, records)).splitlines()
    plain, request = map(json.loads, lines)
    assert (plain["level"], plain["message"]) == ("info", f"{FORGED} left")
    assert request["request_id"] == FORGED
    assert (request["seconds"], request["tokens"], "error" in request) == (0.1235, 0, False)


def test_a_traceback_stays_inside_its_json_record(caplog):
    try:
        raise ValueError("one\ntwo")
    except ValueError:
        logging.getLogger("any").exception("failed")
    (line,) = JsonFormatter().format(caplog.records[0]).splitlines()
    assert json.loads(line)["exception"].endswith("ValueError: one\ntwo")
