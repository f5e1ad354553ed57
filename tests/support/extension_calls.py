"""Records the calls of the compiled extension."""

from sgdhess_fused.update.backends import extension


def extension_calls(monkeypatch):
    """Returns a list that gets the name and the arguments of each call from now on."""
    module, calls = extension.load().module, []

    def noting(name, function):
        return lambda *arguments: (calls.append((name, arguments)), function(*arguments))[1]

    for name, function in list(vars(module).items()):
        if callable(function) and not name.startswith("_"):
            monkeypatch.setattr(module, name, noting(name, function))
    return calls
