"""Schemathesis, against the document that the server gives out."""

import schemathesis
from hypothesis import given, settings
from in_process import SMALL, on_postgresql, on_sqlite
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from gemmsmith.tuner.workload.fields import Workload


@on_postgresql  # which refuses more values than SQLite
def test_no_request_causes_a_server_error(api):
    api.register()
    api.tune()
    admin = api.token("admin")
    document = schemathesis.openapi.from_asgi("/openapi.json", api.http.app, headers=admin)
    document.config.generation.update(with_security_parameters=False)  # or most requests would stop at a 401
    operations = [operation.ok() for operation in document.get_all_operations()]
    assert len(operations) > 15

    for operation in operations:

        @settings(max_examples=30)
        @given(operation.as_strategy() | operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))
        def check(case):
            assert case.call_and_validate(headers=admin, checks=[not_a_server_error]).status_code not in (401, 403)

        check()


@on_sqlite
def test_sending_every_documented_default_changes_no_workload(api):
    document = api.http.get("/openapi.json").json()
    query = {
        parameter["name"]: parameter["schema"]
        for parameter in document["paths"]["/v1/kernels/best"]["get"]["parameters"]
    }
    assert query["dtype"]["default"] == "f16"
    for schemas in (query, document["components"]["schemas"]["Workload"]["properties"]):
        defaults = {name: schemas[name].get("default") for name in Workload.model_fields}
        assert Workload.parse(defaults | SMALL) == Workload.parse(SMALL)
