//! Compares the pool that an ID was issued in with the pools that the ID leads to now.

use crate::ceph::Pool;
use crate::id::{ClusterId, Token};

/// What has become of the pool that an ID was issued in.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum PoolHistory {
    /// The ID still leads to that same pool, which has the forwarding markers of all moves.
    Intact,
    /// The ID leads to a pool that has only the name or the number, as after a failover or a rename.
    Replaced,
    /// The ID leads to no pool.
    Gone,
}

impl PoolHistory {
    /// `pools` are the pools that the ID leads to now.
    pub fn of(cluster: &ClusterId, token: &Token, pools: &[Pool]) -> Self {
        let is_issuer = |pool: &Pool| {
            pool.cluster().id() == cluster && pool.number() == token.pool_number && token.matches_pool(pool.name())
        };
        if pools.iter().any(is_issuer) {
            Self::Intact
        } else if pools.is_empty() {
            Self::Gone
        } else {
            Self::Replaced
        }
    }
}
