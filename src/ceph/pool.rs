//! The handle for one RADOS namespace of one pool, which wraps an I/O context of librados.

use std::ffi::c_int;
use std::fmt::{self, Display};
use std::ptr;
use std::sync::Arc;

use ceph::rados as sys;

use super::connection::cluster::Cluster;
use super::error::{Absent, CephResult, c_string};
use super::ffi;
use crate::fail_point;
use crate::id::{Namespace, PoolNumber};

#[derive(Clone)]
pub struct Pool(Arc<IoContext>);

struct IoContext {
    raw: sys::rados_ioctx_t,
    cluster: Arc<Cluster>,
    number: PoolNumber,
    name: String,
    namespace: Namespace,
}

// SAFETY: librados lets any thread use an I/O context.
unsafe impl Send for IoContext {}
// SAFETY: librados lets threads share an I/O context as long as no thread changes its settings. The settings are
// changed only before the context is shared.
unsafe impl Sync for IoContext {}

impl Drop for IoContext {
    fn drop(&mut self) {
        // SAFETY: every image holds its pool, and all calls are synchronous, so the context is no longer in use.
        unsafe { sys::rados_ioctx_destroy(self.raw) }
    }
}

/// What happens to a write while the pool is full.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum WhenFull {
    /// A write that needs space fails, and a delete succeeds.
    Try,
    /// The write waits until the pool has space.
    Wait,
}

impl Pool {
    /// Opens a pool by its name. Returns `None` if the cluster has no such pool.
    pub fn by_name(cluster: &Arc<Cluster>, name: &str, namespace: &Namespace) -> CephResult<Option<Self>> {
        let Some(number) = cluster.pool_number(name)? else { return Ok(None) };
        Self::by_number(cluster, number, namespace)
    }

    pub fn by_number(cluster: &Arc<Cluster>, number: PoolNumber, namespace: &Namespace) -> CephResult<Option<Self>> {
        Self::open(cluster, number, namespace, WhenFull::Try)
    }

    /// Opens a pool for a workload's writes, which must wait while the pool is full.
    pub fn for_workload_io(cluster: &Arc<Cluster>, name: &str, namespace: &Namespace) -> CephResult<Option<Self>> {
        let Some(number) = cluster.pool_number(name)? else { return Ok(None) };
        Self::open(cluster, number, namespace, WhenFull::Wait)
    }

    pub(super) fn open(
        cluster: &Arc<Cluster>,
        number: PoolNumber,
        namespace: &Namespace,
        when_full: WhenFull,
    ) -> CephResult<Option<Self>> {
        let Some(name) = cluster.pool_name(number)? else { return Ok(None) };
        let c_namespace = c_string(namespace.as_str())?;
        let mut raw = ptr::null_mut();
        // SAFETY: the cluster is connected, and the context made here keeps it so.
        let status = unsafe { sys::rados_ioctx_create2(cluster.raw(), number.0.into(), &raw mut raw) };
        if cluster.check(status, format_args!("open pool {name:?}")).if_present()?.is_none() {
            return Ok(None);
        }
        // SAFETY: the context is valid and not yet shared.
        unsafe {
            sys::rados_ioctx_set_namespace(raw, c_namespace.as_ptr());
            if when_full == WhenFull::Try {
                ffi::rados_set_pool_full_try(raw);
            }
        }
        Ok(Some(Self(Arc::new(IoContext {
            raw,
            cluster: cluster.clone(),
            number,
            name,
            namespace: namespace.clone(),
        }))))
    }

    /// Opens a separate I/O context that reads objects as they were in the snapshot with this number.
    pub(super) fn at_snapshot(&self, number: u64) -> CephResult<Option<Self>> {
        let Some(pool) = Self::by_number(self.cluster(), self.number(), self.namespace())? else { return Ok(None) };
        // SAFETY: the context is valid and not yet shared.
        unsafe { sys::rados_ioctx_snap_set_read(pool.raw(), number) };
        Ok(Some(pool))
    }

    /// Returns true if both handles mean the same pool and namespace, even if they were opened through different
    /// clusterIDs.
    pub fn is_same_as(&self, other: &Self) -> crate::error::Result<bool> {
        if self.number() != other.number() || self.namespace() != other.namespace() {
            return Ok(false);
        }
        Ok(self.cluster().fsid()? == other.cluster().fsid()?)
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.0.cluster
    }

    pub fn number(&self) -> PoolNumber {
        self.0.number
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn namespace(&self) -> &Namespace {
        &self.0.namespace
    }

    pub(super) fn raw(&self) -> sys::rados_ioctx_t {
        self.0.raw
    }

    /// Makes a C call that changes something in Ceph, with a fail point before and after the call.
    pub(super) fn change(&self, call: impl FnOnce() -> c_int, action: impl Display) -> CephResult<()> {
        fail_point::entering(&action);
        self.check_change(call(), action)
    }

    /// Checks the status of a change. A timeout is recorded, because the OSD may still apply the change later.
    pub(super) fn check_change(&self, status: c_int, action: impl Display) -> CephResult<()> {
        if status == -libc::ETIMEDOUT {
            self.cluster().record_lost_request();
        }
        self.check(status, action)?;
        fail_point::passed();
        Ok(())
    }

    pub(super) fn check(&self, status: c_int, action: impl Display) -> CephResult<usize> {
        self.cluster().check(status, format_args!("{action} in pool {self}"))
    }
}

/// Formats the pool as the `rbd` program does: `pool` or `pool/namespace`.
impl Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if !self.namespace().is_default() {
            write!(f, "/{}", self.namespace())?;
        }
        Ok(())
    }
}
