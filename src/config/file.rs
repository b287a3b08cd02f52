//! Follows the config file, and keeps the last good entries through a broken edit.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tracing::{info, warn};

use super::clusters::{ClusterConfig, ClusterList};
use super::text;
use crate::error::{Result, bail, error};
use crate::id::ClusterId;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ConfigState {
    Ok,
    Missing,
    Empty,
    /// All or part of it. The last good entries stay in use.
    Invalid,
}

impl ConfigState {
    pub const ALL: [Self; 4] = [Self::Ok, Self::Missing, Self::Empty, Self::Invalid];
}

impl fmt::Display for ConfigState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub struct ConfigFile {
    pub path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the file last read as. It is parsed and reported again only when this changes.
    seen: Option<Result<Option<String>>>,
    entries: BTreeMap<ClusterId, Result<Arc<ClusterConfig>>>,
    faults: Vec<String>,
    has_bad_entry: bool,
}

impl ConfigFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, state: Mutex::default() }
    }

    pub fn cluster(&self, id: &ClusterId) -> Result<Arc<ClusterConfig>> {
        let state = self.current();
        let path = self.path.display();
        if let Some(entry) = state.entries.get(id) {
            return entry.clone().map_err(|fault| error!(Unavailable, "clusterID \"{id}\" in {path}: {fault}"));
        }
        let known: Vec<&str> = state.entries.keys().map(ClusterId::as_str).take(10).collect();
        let reason = if !state.faults.is_empty() {
            state.faults.join("; ")
        } else if state.seen == Some(Ok(None)) {
            "the file does not exist".to_owned()
        } else if known.is_empty() {
            "the file lists no cluster".to_owned()
        } else {
            format!("it has {}", known.join(", "))
        };
        bail!(Unavailable, "clusterID \"{id}\" is not in {path}: {reason}")
    }

    pub fn cluster_ids(&self) -> Vec<ClusterId> {
        self.current().entries.keys().cloned().collect()
    }

    /// Those that no clusterID can be blamed for.
    pub fn faults(&self) -> Vec<String> {
        self.current().faults.clone()
    }

    pub fn state(&self) -> ConfigState {
        let state = self.current();
        if state.has_bad_entry || !state.faults.is_empty() {
            ConfigState::Invalid
        } else if state.seen == Some(Ok(None)) {
            ConfigState::Missing
        } else if state.entries.is_empty() {
            ConfigState::Empty
        } else {
            ConfigState::Ok
        }
    }

    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let content = text::read(&self.path).map_err(|cause| error!(Invalid, "{cause}"));
        if state.seen.as_ref() != Some(&content) {
            let _span = tracing::info_span!("config", path = %self.path.display()).entered();
            state.load(content.clone().and_then(|text| ClusterList::parse(&text.unwrap_or_default())));
            state.seen = Some(content);
        }
        state
    }
}

impl State {
    fn load(&mut self, parsed: Result<ClusterList>) {
        let list = parsed
            .unwrap_or_else(|fault| ClusterList { unnamed_faults: vec![fault.message], ..ClusterList::default() });
        let mut last_good = std::mem::take(&mut self.entries);
        last_good.retain(|_, entry| entry.is_ok());
        self.faults = list.unnamed_faults.into_iter().take(10).collect();

        self.has_bad_entry = list.entries.values().any(Result::is_err);
        for (id, entry) in list.entries {
            let previous = last_good.remove(&id);
            if let Err(fault) = &entry {
                warn!(kept_last_good = previous.is_some(), "clusterID \"{id}\": {fault}");
            }
            self.entries.insert(id, entry.or_else(|fault| previous.unwrap_or(Err(fault))));
        }
        for fault in &self.faults {
            warn!(kept_last_good = !last_good.is_empty(), "{fault}");
        }
        // What cannot be read may be an entry that seems to have gone.
        if !self.faults.is_empty() {
            self.entries.append(&mut last_good);
        }
        info!(clusters = self.entries.values().flatten().count(), "config loaded");
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::error::Kind;

    #[test]
    fn edits_apply_and_broken_ones_keep_the_last_good_entry() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("config.json");
        let file = ConfigFile::new(path.clone());
        let monitors = |id| file.cluster(&ClusterId::new(id).unwrap()).map(|entry| entry.monitors.to_string());
        let refusal = |id, cause| {
            let error = monitors(id).unwrap_err();
            assert_eq!(error.kind(), Kind::Unavailable);
            for part in [cause, "config.json", &format!("\"{id}\"")] {
                assert!(error.message.contains(part), "{error}");
            }
        };

        refusal("a", "does not exist");
        fs::write(&path, r#"[{"clusterID":"a","monitors":["m:1"]},{"clusterID":"b"}]"#).unwrap();
        assert_eq!(monitors("a").unwrap(), "m:1");
        refusal("b", "no address");
        refusal("c", "it has a, b");

        for broken in [r#"[{"clusterID":"a"}]"#, r#"[{"clusterI":"a"}]"#, "[{", &" ".repeat((4 << 20) + 1)] {
            fs::write(&path, broken).unwrap();
            assert_eq!(monitors("a").unwrap(), "m:1");
        }
        refusal("c", "larger than 4 MiB");

        fs::write(&path, r#"[{"clusterID":"a","monitors":["m:2"]}]"#).unwrap();
        assert_eq!(monitors("a").unwrap(), "m:2");
        fs::write(&path, "[]").unwrap();
        refusal("a", "lists no cluster");
    }
}
