"""Checks in the forms that CI systems read: JUnit XML, and GitHub's annotations and summary."""

from collections.abc import Iterator, Mapping
from xml.etree import ElementTree

from quantledger.reports import markdown, overview
from quantledger.reports.text import printable
from quantledger.schemas.gates import Check, all_accepted

Suites = Mapping[str, list[Check]]
"""The checks of each plan or receipt."""

JUNIT_MARK = b'<testsuites name="quantledger"'


def junit(suites: Suites) -> bytes:
    root = ElementTree.Element("testsuites", name="quantledger")
    for title, checks in suites.items():
        outcomes = [check.outcome for check in checks]
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=printable(title),
            tests=str(len(checks)),
            failures=str(outcomes.count("failed")),
            skipped=str(outcomes.count("unchecked") + outcomes.count("overridden")),
        )
        for check in checks:
            case = ElementTree.SubElement(
                suite, "testcase", name=printable(check.name), classname=printable(title)
            )
            details = [printable(detail) for detail in check.details]
            text = "\n".join(details)
            if check.outcome == "passed":
                ElementTree.SubElement(case, "system-out").text = text
            else:
                tag = "failure" if check.outcome == "failed" else "skipped"
                ElementTree.SubElement(case, tag, message=" ".join(details)).text = text
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def annotations(suites: Suites) -> Iterator[str]:
    levels = {"failed": "error", "overridden": "warning"}
    for title, checks in suites.items():
        for check in checks:
            if level := levels.get(check.outcome):
                heading = _data(f"{title}: {check.name}").replace(":", "%3A").replace(",", "%2C")
                yield f"::{level} title={heading}::{'%0A'.join(map(_data, check.details))}"


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def step_summary(suites: Suites) -> str:
    return "".join(
        f"### {markdown.escape(title)}: {'passed' if all_accepted(checks) else 'failed'}\n\n"
        f"{markdown.table(overview.checks_table(checks, 'Check'))}\n\n"
        for title, checks in suites.items()
    )
