//! Turns a command's arguments into the pools and the volumes that the command works on.

pub mod naming;
pub mod scope;
