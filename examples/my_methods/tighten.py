from dataclasses import replace

import qforge


@qforge.register_method("Tighten")
class Tighten(qforge.BlockMethod):
    """Gives each activation the range that leaves the least error at the end of the block."""

    def fit(self, problem):
        plan = problem.draft()
        for group in sorted(problem.free_groups):
            errors = {}
            for ratio in (1, 0.9, 0.8, 0.7, 0.6):
                grid = replace(plan.groups[group], scale=plan.groups[group].scale * ratio)
                errors[grid] = problem.error(replace(plan, groups=plan.groups | {group: grid}))
            plan.groups[group] = min(errors, key=errors.get)
        return plan
