//! One namespace of one pool.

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
pub struct Pool(Arc<Context>);

struct Context {
    raw: sys::rados_ioctx_t,
    cluster: Arc<Cluster>,
    number: PoolNumber,
    name: String,
    namespace: Namespace,
}

// SAFETY: librados lets threads share a context as long as none changes its settings, and
// these are set only before it is shared.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every image holds its pool, and all calls are synchronous, so nothing uses it.
        unsafe { sys::rados_ioctx_destroy(self.raw) }
    }
}

/// What becomes of a write to a full pool.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum WhenFull {
    /// It fails if it needs room, and a delete goes through.
    Try,
    Wait,
}

impl Pool {
    pub fn by_name(cluster: &Arc<Cluster>, name: &str, namespace: &Namespace) -> CephResult<Option<Self>> {
        cluster.pool_number(name)?.map_or(Ok(None), |number| Self::by_number(cluster, number, namespace))
    }

    pub fn by_number(cluster: &Arc<Cluster>, number: PoolNumber, namespace: &Namespace) -> CephResult<Option<Self>> {
        Self::open(cluster, number, namespace, WhenFull::Try)
    }

    /// For a workload's writes, which must wait while the pool is full.
    pub fn for_io(cluster: &Arc<Cluster>, name: &str, namespace: &Namespace) -> CephResult<Option<Self>> {
        cluster.pool_number(name)?.map_or(Ok(None), |number| Self::open(cluster, number, namespace, WhenFull::Wait))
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
        Ok(Some(Self(Arc::new(Context { raw, cluster: cluster.clone(), number, name, namespace: namespace.clone() }))))
    }

    /// A context of its own, in which objects are read as a snapshot has them.
    pub(super) fn at_snapshot(&self, number: u64) -> CephResult<Option<Self>> {
        let pool = Self::by_number(self.cluster(), self.number(), self.namespace())?;
        // SAFETY: the context is valid and not yet shared.
        Ok(pool.inspect(|pool| unsafe { sys::rados_ioctx_snap_set_read(pool.raw(), number) }))
    }

    /// Also if it was reached through another clusterID.
    pub fn is_same_as(&self, other: &Self) -> crate::error::Result<bool> {
        Ok((self.number(), self.namespace()) == (other.number(), other.namespace())
            && self.cluster().fsid()? == other.cluster().fsid()?)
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

    /// Makes a call that changes something.
    pub(super) fn change(&self, call: impl FnOnce() -> c_int, action: impl Display) -> CephResult<()> {
        fail_point::entering(&action);
        self.conclude(call(), action)
    }

    pub(super) fn conclude(&self, status: c_int, action: impl Display) -> CephResult<()> {
        if status == -libc::ETIMEDOUT {
            self.cluster().note_lost_request();
        }
        self.check(status, action).map(|_| fail_point::passed())
    }

    pub(super) fn check(&self, status: c_int, action: impl Display) -> CephResult<usize> {
        self.cluster().check(status, format_args!("{action} in pool {self}"))
    }
}

/// As the `rbd` program spells it: `pool` or `pool/namespace`.
impl Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if !self.namespace().is_default() {
            write!(f, "/{}", self.namespace())?;
        }
        Ok(())
    }
}
