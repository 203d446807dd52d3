from tests.doctor.conftest import dense, tim  # noqa: F401
