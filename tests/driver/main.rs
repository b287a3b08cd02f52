//! The real binary, over its socket, against real Ceph. `scripts/test` sets up what these need.
//!
//! `host::` runs on this kernel with rbd-fuse, `guest::` in a virtual machine with krbd and
//! rbd-nbd. `node::` holds the scenarios that run with every mounter.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "a test fails by panicking")]

mod guest;
mod host;
mod node;
mod support;
