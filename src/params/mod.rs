//! Classes, attributes, capabilities, sizes and limits as values, in ceph-csi's spelling.
//!
//! This module owns every parameter's name and default. A value that leaves it has been checked, so no later layer
//! parses a user's text again. It does no I/O.

mod capability;
mod class;
mod context;
mod encryption;
mod keys;
mod layout;
mod limits;
mod node_options;
mod protections;
mod replication;
mod size;
mod snapshot;
mod topology;

use std::collections::BTreeMap;
use std::time::Duration;

pub use capability::{Access, AccessMode, AccessType, Capability};
pub use class::Class;
pub use context::Context;
pub use limits::Limits;
pub use node_options::NodeOptions;
pub use replication::{GroupClass, ReplicationClass, fence_cluster};
pub use size::CapacityRange;
pub use snapshot::SnapshotClass;
pub use topology::{Placement, Requirement, label_name};

use crate::duration::duration;
use crate::error::{Result, bail, ensure, error};
use crate::id::Namespace;

pub type Strings = BTreeMap<String, String>;

pub const OWNER_KEYS: [&str; 3] =
    ["csi.storage.k8s.io/pvc/name", "csi.storage.k8s.io/pvc/namespace", "csi.storage.k8s.io/pv/name"];

/// Parses the value of `key`, if it has one, and names the key in any error.
pub fn read<T>(strings: &Strings, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    strings
        .get(key)
        .map(|value| parse(value.trim()).map_err(|fault| fault.about(format_args!("parameter {key}"))))
        .transpose()
}

/// For the keys where ceph-csi takes an empty value as none.
pub fn read_unless_empty<T>(strings: &Strings, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    Ok(read(strings, key, |text| (!text.is_empty()).then(|| parse(text)).transpose())?.flatten())
}

pub fn require<T>(strings: &Strings, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    read(strings, key, parse)?.ok_or_else(|| error!(Invalid, "parameter {key} is required"))
}

pub fn subset(strings: &Strings, keep: impl Fn(&str) -> bool) -> Strings {
    strings.iter().filter(|(key, _)| keep(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

pub fn boolean(text: &str) -> Result<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => bail!(Invalid, "{text:?} is neither true nor false"),
    }
}

/// For a call that needs no other attribute.
pub fn asks_for_encryption(attributes: &Strings) -> Result<bool> {
    Ok(read_unless_empty(attributes, "encrypted", boolean)? == Some(true))
}

pub fn retention(strings: &Strings) -> Result<Option<Duration>> {
    read(strings, "retention", duration)
}

pub fn check_namespace(given: Option<&Namespace>, configured: &Namespace) -> Result<()> {
    ensure!(
        given.is_none_or(|given| given == configured),
        Invalid,
        "parameter radosNamespace cannot choose a namespace, and this clusterID's is {:?}; \
         use a clusterID whose config entry has the right rbd.radosNamespace",
        configured.as_str()
    );
    Ok(())
}
