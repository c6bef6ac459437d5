"""`meshplan solve`, and the format that it reads."""

import gzip
import itertools
import json
import signal

import numpy as np
import pytest

from planner import solver
from planner.cli import main
from planner.solver import iopddl


def random_problem(seed, nodes=6, edges=10):
    """With repeated edges, loops, empty intervals and pairs to avoid."""
    random = np.random.default_rng(seed)
    sizes, ends = random.integers(1, 4, nodes), random.integers(nodes, size=(edges, 2))
    tables = [random.integers(10**13, size=sizes[u] * sizes[v]) for u, v in ends]
    usages = [random.integers(20, size=size).tolist() for size in sizes]
    return {
        "name": "a name with [1, 2] in it",
        "nodes": {
            "intervals": np.sort(random.integers(9, size=(nodes, 2))).tolist(),
            "costs": [random.integers(10**13, size=size).tolist() for size in sizes],
            "usages": usages,
        },
        "edges": {"nodes": ends.tolist(), "costs": [np.where(t % 16, t, 10**18).tolist() for t in tables]},
        "usage_limit": 5 * nodes,
    }


def price(problem, choices):
    """The cost, or None if the choices don't fit."""
    nodes, edges = problem["nodes"], problem["edges"]
    for time in range(9):
        rows = zip(nodes["intervals"], nodes["usages"], choices, strict=True)
        if sum(usage[choice] for (lo, hi), usage, choice in rows if lo <= time < hi) > problem["usage_limit"]:
            return None
    pairs = zip(edges["nodes"], edges["costs"], strict=True)
    on_edges = sum(cost[choices[u] * len(nodes["costs"][v]) + choices[v]] for (u, v), cost in pairs)
    return on_edges + sum(cost[choice] for cost, choice in zip(nodes["costs"], choices, strict=True))


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(content, *flags, name="problem.json"):
        data = content if isinstance(content, bytes) else json.dumps({"problem": content}, indent=1).encode()
        (tmp_path / name).write_bytes(data)
        return main(["solve", str(tmp_path / name), *flags]), *capsys.readouterr()

    return run


def test_small_problems_get_the_optimum_or_are_called_infeasible(run, monkeypatch):
    monkeypatch.setattr(iopddl, "BLOCK", 7)
    outcomes = set()
    for seed in range(60):
        problem = random_problem(seed)
        plans = itertools.product(*(range(len(cost)) for cost in problem["nodes"]["costs"]))
        costs = [cost for plan in plans if (cost := price(problem, plan)) is not None]
        status, out, err = run(problem, "--json")
        if not costs:
            assert (status, out) == (3, "")
            assert "infeasible. At time" in err
            outcomes.add("infeasible")
            continue
        answer = json.loads(out)
        assert answer["cost"] == price(problem, answer["choices"]) == min(costs)
        assert answer["cost"] * (1 - 1e-4) <= answer["lower_bound"] <= answer["cost"]
        assert ("Every plan that fits does" in err) == (min(costs) >= 10**18)
        outcomes.add(min(costs) >= 10**18)
    assert outcomes == {"infeasible", True, False}


def test_a_compressed_file_without_a_limit_or_edges(run):
    nodes = {"intervals": [[0, 1]] * 2, "costs": [[7, 5], [1000]], "usages": [[1, 9], [2]]}
    text = json.dumps({"problem": {"nodes": nodes, "edges": {"nodes": [], "costs": []}}})
    status, out, _ = run(gzip.compress(text.encode("utf-8-sig")), name="problem.json.gz")
    assert (status, out) == (0, "cost 1,005, lower bound 1,005, optimal\npeak usage 11\n[1, 0]\n")


def test_equal_lists_become_one_table(tmp_path):
    nodes = {"intervals": [[0, 1]] * 9, "costs": [[7, 5]] * 9, "usages": [[1, 9]] * 9}
    edges = {"nodes": [[node, node + 1] for node in range(8)], "costs": [[0, 1, 2, 3]] * 8}
    (tmp_path / "p.json").write_text(json.dumps({"problem": {"nodes": nodes, "edges": edges}}))
    assert len(iopddl.read(tmp_path / "p.json").graph().listing().tables) == 2


def test_ctrl_c_gives_the_best_plan_so_far(run, monkeypatch):
    def interrupted(*arguments, progress, **options):
        def report(cost, bound):
            if not options["stop"].is_set():
                signal.raise_signal(signal.SIGINT)

        return solve(*arguments, progress=report, **options)

    solve, handler = solver.solve, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(solver, "solve", interrupted)
    problem = random_problem(0, nodes=200, edges=900) | {"usage_limit": 800}
    status, out, err = run(problem, "--json", "--seconds", "600")
    assert (status, "Interrupted" in err) == (0, True)
    assert json.loads(out)["cost"] == price(problem, json.loads(out)["choices"])
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_wrong_answer_fails_the_check(run, monkeypatch):
    monkeypatch.setattr(solver, "solve", lambda *_, **__: solver.Solution(dict.fromkeys(range(6), 0), 1, 0, 0))
    status, out, err = run(random_problem(0) | {"usage_limit": 999})
    assert (status, out, "failed its check" in err) == (1, "", True)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("nodes",), [], "no problem.nodes.costs"),
        (("nodes", "costs"), 5, "nodes.costs must be a list of lists"),
        (("nodes", "costs"), [1, 2], "nodes.costs[0] must be a list of one or more integers"),
        (("nodes", "costs", 1), [], "nodes.costs[1] must be"),
        (("nodes", "costs", 1), [0.5], "nodes.costs[1] must be"),
        (("nodes", "costs", 1), [True], "nodes.costs[1] must be"),
        (("nodes", "costs", 1), [2**63], "2⁶³ or more"),
        (("nodes", "usages", 2), [-1], "nodes.usages[2] has a negative number"),
        (("nodes", "usages", 2), [1] * 9, "nodes.usages[2] has 9 numbers"),
        (("nodes", "intervals"), [[0, 1]], "has 1 lists, and needs 6"),
        (("edges", "nodes", 3), [0, 6], "edges.nodes[3] names node 6"),
        (("edges", "costs", 3), [1] * 11, "edges.costs[3] has 11 numbers"),
        (("usage_limit",), "9", "usage_limit must be an integer"),
    ],
)
def test_a_malformed_problem_is_named(run, path, value, message):
    part = problem = random_problem(0)
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    status, out, err = run(problem)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"", "p.json", "not valid JSON"),
        (b'{"a": [1,\n2],\n"b": [1,, 2]}', "p.json", "on line 3"),
        (b"\xff\xfe", "p.json", "UTF-8"),
        (b"[" * 100_000, "p.json", "Cannot read"),
        (b"{}", "p.gz", "Not a gzipped file"),
        (gzip.compress(b"{}" * 99, mtime=0)[:-9], "p.gz", "Cannot read"),
    ],
    ids=["empty", "syntax", "encoding", "nesting", "plain", "cut"],
)
def test_an_unreadable_file_is_named(run, data, name, message):
    status, _, err = run(data, name=name)
    assert (status, message in err) == (2, True)


def test_limits_and_flags_are_checked(run, monkeypatch, tmp_path):
    assert run(random_problem(0), "--seconds", "0")[0] == main(["solve", str(tmp_path / "missing.json")]) == 2
    monkeypatch.setattr(iopddl, "MAX_CHARACTERS", 100)
    assert "of text" in run(random_problem(0))[2]
