from tests.end_to_end.project import contents


def results(folder):
    """All that a build promises to repeat. The context holds timings."""
    return {name: data for name, data in contents(folder).items() if name != "build_context.json"}


def spy(monkeypatch, owner, name):
    """A list that grows with each call of `owner.name`."""
    calls, real = [], getattr(owner, name)

    def recording(*arguments, **options):
        calls.append(arguments)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, recording)
    return calls
