//! One namespace of one pool.

use std::ffi::c_int;
use std::fmt::{self, Display};
use std::ptr;
use std::sync::Arc;

use ceph::rados as sys;

use super::cluster::Cluster;
use super::error::{Absent, CephResult, c_string};
use super::ffi;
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

impl Pool {
    pub fn by_name(cluster: &Arc<Cluster>, name: &str, namespace: &Namespace) -> CephResult<Option<Self>> {
        cluster.pool_number(name)?.map_or(Ok(None), |number| Self::by_number(cluster, number, namespace))
    }

    pub fn by_number(cluster: &Arc<Cluster>, number: PoolNumber, namespace: &Namespace) -> CephResult<Option<Self>> {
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
            // On a full pool, writes then fail where they would hang, and deletes go through.
            ffi::rados_set_pool_full_try(raw);
        }
        Ok(Some(Self(Arc::new(Context { raw, cluster: cluster.clone(), number, name, namespace: namespace.clone() }))))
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

    /// For a call that changes something.
    pub(super) fn check_change(&self, status: c_int, action: impl Display) -> CephResult<()> {
        self.check(status, action).map(|_| crate::fail_point::passed())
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
