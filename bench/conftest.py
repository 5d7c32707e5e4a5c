from typing import Any

import pytest

from common.machine import describe_machine


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard", default="0/1", help="i/n: every n-th case of the op benchmark")
    parser.addoption("--turns", help="a lock file: shards compile together, then time in turn")


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    machine_info.clear()
    machine_info.update(describe_machine())


def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    def case_of(item: Any) -> Any:
        return item.callspec.params.get("case") if hasattr(item, "callspec") else None

    index, count = map(int, config.getoption("--shard").split("/"))
    mine = set(list(dict.fromkeys(map(case_of, items)))[index::count])
    items[:] = [item for item in items if case_of(item) in mine]
