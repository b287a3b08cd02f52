//! Which transitions of the life cycle table the run's processes have taken.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use crate::support::{Lab, text};

/// The file that `RBD_CSI_TRANSITION_LOG` names. Every controller and command of the run appends to it.
pub struct TransitionLog(PathBuf);

impl TransitionLog {
    pub fn for_lab(lab: &mut Lab) -> Self {
        let path = lab.path("transitions");
        lab.environment.push(("RBD_CSI_TRANSITION_LOG", text(&path)));
        Self(path)
    }

    fn transitions(&self, prefix: &str) -> BTreeSet<String> {
        let log = fs::read_to_string(&self.0).unwrap_or_default();
        log.lines().filter_map(|line| line.strip_prefix(prefix)).map(str::to_owned).collect()
    }

    /// The legal transitions that no process has taken yet.
    pub fn missing(&self) -> Vec<String> {
        self.transitions("legal ").difference(&self.transitions("taken ")).cloned().collect()
    }

    pub fn assert_all_taken(&self) {
        let legal = self.transitions("legal ");
        assert!(!legal.is_empty(), "no process has logged the table of transitions");
        let missing = self.missing();
        assert!(missing.is_empty(), "the run never took these transitions: {missing:#?}");
        assert_eq!(self.transitions("taken "), legal);
    }
}
