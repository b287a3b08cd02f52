//! A stateless CSI driver for Ceph RBD. `docs/architecture.md` describes the layers.

#![cfg_attr(all(feature = "fuzz", not(test)), no_main, allow(dead_code))]

mod ceph;
mod cli;
mod config;
mod crypt;
mod duration;
mod error;
mod fail_point;
mod finding;
#[cfg(any(test, feature = "fuzz"))]
mod fuzz;
mod grpc;
mod host;
mod https;
mod id;
mod kubernetes;
mod legacy;
mod monitoring;
mod node;
mod operator;
mod parallel;
mod progress;
mod replication;
mod snapshot;
#[cfg(test)]
mod testing;
mod volume;

fn main() {
    host::exit_at_once(cli::run())
}
