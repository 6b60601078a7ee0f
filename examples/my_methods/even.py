from dataclasses import dataclass

import qforge


@qforge.register_method("Even")
class Even(qforge.GraphPass):
    """Brings the mean magnitudes of each tensor's channels closer together."""

    @dataclass
    class Options:
        power: float = qforge.setting(0.25, "0 changes nothing; 1 makes them equal.", minimum=0, maximum=1)

    def rewrite(self, problem):
        for region, by_batch in problem.measure(lambda rows: rows.abs().sum(0)).items():
            magnitudes = by_batch.sum(0) + 1e-12
            problem.divide(region, (magnitudes / magnitudes.mean()).clip(0.01) ** self.options.power)
        return problem.rescaled()
