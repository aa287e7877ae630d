"""Logins and roles that hold only part of the documented policies."""


def all_but(grants, *names):
    """The optional actions that are in none of the named grants."""
    assert set(names) <= {grant.name for grant in grants}
    held = {a for grant in grants if grant.name in names or not grant.purpose for a in grant.actions}
    return sorted({action for grant in grants for action in grant.actions} - held)
