//! Commands to the monitors and to the mgr.

use std::ptr;

use ceph::rados as sys;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::report;
use crate::ceph::error::{CephError, CephResult, c_string, owned_bytes};
use crate::ceph::{Cluster, ffi};
use crate::error::{Result, error};

#[derive(Clone, Copy)]
enum Daemon {
    Monitor,
    Manager,
}

impl Cluster {
    pub(in crate::ceph) fn monitor_command<T: DeserializeOwned>(&self, command: &Value) -> Result<T> {
        report::parse(&self.run_command(command)?)
            .map_err(|cause| error!(Internal, "unexpected reply to {}: {cause}", command["prefix"]))
    }

    pub(in crate::ceph) fn run_command(&self, command: &Value) -> CephResult<Vec<u8>> {
        self.send(Daemon::Monitor, command)
    }

    pub fn manager_command(&self, command: &Value) -> CephResult<Vec<u8>> {
        self.send(Daemon::Manager, command)
    }

    fn send(&self, daemon: Daemon, command: &Value) -> CephResult<Vec<u8>> {
        let text = c_string(&command.to_string())?;
        let send = match daemon {
            Daemon::Monitor => sys::rados_mon_command,
            Daemon::Manager => ffi::rados_mgr_command,
        };
        let (mut output, mut length, mut remark, mut remark_length) = (ptr::null_mut(), 0, ptr::null_mut(), 0);
        // SAFETY: the handle is connected, and the command outlives the call. librados allocates
        // both outputs, which are copied and then freed once.
        let (status, reply, remark) = unsafe {
            let status = send(
                self.raw(),
                &mut text.as_ptr(),
                1,
                ptr::null(),
                0,
                &raw mut output,
                &raw mut length,
                &raw mut remark,
                &raw mut remark_length,
            );
            let copies = (status, owned_bytes(output, length), owned_bytes(remark, remark_length));
            sys::rados_buffer_free(output);
            sys::rados_buffer_free(remark);
            copies
        };
        let remark = String::from_utf8_lossy(&remark);
        let remark = remark.trim().lines().last().map(|line| format!(" [{line}]")).unwrap_or_default();
        let checked = self.check(status, format_args!("run {}{remark}", command["prefix"]));
        checked.inspect_err(CephError::retire_connection).map(|_| reply)
    }
}
