"""Rules for comparing arrays directly."""

from dataclasses import replace

from qualify.portable.judge.limit import limit_for
from qualify.portable.judge.policy import FP32
from qualify.portable.judge.rule import Rule
from qualify.portable.judge.scale import Sizes


def rule_of(decision, policy=FP32, settings=None, **written):
    policy = replace(policy, **written)
    return Rule(decision, Sizes(1.0), policy, limit_for(policy, 1.0), settings or {})
