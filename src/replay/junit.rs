use std::collections::BTreeMap;
use std::time::Duration;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::CaseResult;
use crate::session::printable;

/// A report in the JUnit XML that CI services show, with a suite for each agent.
#[derive(Default)]
pub struct JunitReport {
    suites: BTreeMap<String, TestSuite>,
}

impl JunitReport {
    /// Adds a case.
    pub fn add(&mut self, result: &CaseResult) {
        let mut status = TestCaseStatus::success();
        if !result.passed {
            let paths: Vec<&str> =
                result.differences.iter().take(3).map(|difference| &*difference.path).collect();
            status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            status
                .set_message(printable(&format!("differs at {}", paths.join(", "))).into_owned())
                .set_description(result.to_string());
        }
        let (agent, mut case) = (
            printable(&result.agent).into_owned(),
            TestCase::new(printable(&result.id).into_owned(), status),
        );
        case.set_classname(agent.clone()).set_time(Duration::from_millis(result.cost.replayed_ms));
        self.suites
            .entry(agent.clone())
            .or_insert_with(|| TestSuite::new(agent))
            .add_test_case(case);
    }

    /// The document.
    pub fn finish(self) -> String {
        let mut report = Report::new("tapebus replay");
        report.add_test_suites(self.suites.into_values());
        report.to_string().expect("a string takes any text")
    }
}
