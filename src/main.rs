//! A stateless CSI driver for Ceph RBD. `docs/architecture.md` describes the layers.

mod ceph;
mod cli;
mod config;
mod error;
mod finding;
mod grpc;
mod host;
mod id;
mod kubernetes;
mod legacy;
mod monitoring;
mod node;
mod operator;
mod progress;
mod snapshot;
#[cfg(test)]
mod testing;
mod volume;

fn main() {
    host::exit_at_once(cli::run())
}
