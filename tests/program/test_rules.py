"""Which rule a worker finds for a place."""

from envherd._program.rules import ANY, CARRY, LEAVE, Rule, rule_for, rule_for_whole


def test_the_nearest_rule_counts_and_otherwise_the_default():
    rules = {("CONFIG",): CARRY, ("CONFIG", "pid"): LEAVE}
    assert rule_for(rules, ("CONFIG", "arm", "joints"), LEAVE).carry
    assert not rule_for(rules, ("CONFIG", "pid"), CARRY).carry
    assert not rule_for(rules, ("OTHER",), LEAVE).carry


def test_a_rule_for_one_item_outweighs_that_for_any():
    rules = {("ENGINE", ANY): LEAVE, ("ENGINE", "gravity"): CARRY}
    assert rule_for(rules, ("ENGINE", "gravity"), LEAVE).carry
    assert not rule_for(rules, ("ENGINE", "descriptor"), CARRY).carry


def test_the_writers_of_a_container_write_its_items():
    rules = {("TASKS", ANY): Rule(True, writers=frozenset("a")), ("TASKS", "push"): Rule(True, writers=frozenset("b"))}
    assert rule_for(rules, ("TASKS", "push"), LEAVE).writers == {"a", "b"}


def test_only_the_programs_choice_inside_an_object_outweighs_a_rule_to_leave_it():
    assert not rule_for_whole({("world",): LEAVE, ("world", "size"): CARRY}, ("world",), CARRY).carry
    assert rule_for_whole({("world",): LEAVE, ("world", "size"): Rule(True, chosen=True)}, ("world",), CARRY).carry
