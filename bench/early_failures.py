"""A pytest plugin that prints each failure at once: a run that is stopped prints no summary."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}", flush=True)
