//! Connections to a cluster, and what its monitors report.

pub mod cluster;
pub mod command;
pub mod connect;
pub mod connections;
pub mod full;
pub mod monmap;
pub mod osd_map;
pub mod report;
pub mod usage;
pub mod version;
