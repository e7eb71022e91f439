import public_surface

from graftwork.registry import get_registry


def test_nothing_public_goes_and_nothing_becomes_public_by_accident():
    get_registry.cache_clear()  # without what other tests have registered
    now, recorded = set(public_surface.surface()), public_surface.recorded()
    assert sorted(recorded - now) == [], "programs written against a release use these"
    assert sorted(now - recorded) == [], "if these are meant as promises, run tests/public_surface.py"
