import pytest

from outlen.errors import OutlenError, needs_extra


def test_a_missing_library_names_the_checkout():
    with pytest.raises(OutlenError, match=r"checkout of outlen, run: pip install '\.\[train\]'"), needs_extra("train"):
        raise ModuleNotFoundError(name="optuna")


def test_a_missing_openmp_names_the_fix():
    with pytest.raises(OutlenError, match="brew install libomp"), needs_extra("train"):
        raise ValueError("XGBoost Library (libxgboost.dylib) could not be loaded: @rpath/libomp.dylib")
    with pytest.raises(ValueError, match="other"), needs_extra("train"):
        raise ValueError("other")
