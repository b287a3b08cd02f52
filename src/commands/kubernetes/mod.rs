//! Reads and writes the objects of Kubernetes and Nomad that represent volumes.

pub mod create_only;
pub mod manifests;
pub mod objects;
pub mod persistent_volumes;
pub mod recover;
