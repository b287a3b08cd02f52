//! What librbd has lately made of each layout in each pool, so that the next images can do without it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::ceph::{Header, Layout, Pool, Template};
use crate::id::{ClusterId, Namespace, PoolNumber};
use crate::progress::lock;

/// A change to Ceph's defaults for new images takes this long to be followed.
const LIFETIME: Duration = Duration::from_secs(30);
/// From then on one caller asks librbd again, while the others go on.
const RENEW_AFTER: Duration = Duration::from_secs(15);

type Key = (ClusterId, u64, PoolNumber, Namespace, Layout);

struct Learned {
    template: Template,
    at: Instant,
    is_being_renewed: bool,
}

#[derive(Default)]
pub struct Templates(Mutex<HashMap<Key, Learned>>);

/// Each connection has its own, since the defaults may depend on the user.
fn key(pool: &Pool, layout: &Layout) -> Key {
    (pool.cluster().id().clone(), pool.cluster().client_id().0, pool.number(), pool.namespace().clone(), layout.clone())
}

impl Templates {
    pub fn get(&self, pool: &Pool, layout: &Layout) -> Option<Template> {
        let mut all = lock(&self.0);
        let learned = all.get_mut(&key(pool, layout)).filter(|learned| learned.at.elapsed() < LIFETIME)?;
        let must_renew = learned.at.elapsed() >= RENEW_AFTER && !std::mem::replace(&mut learned.is_being_renewed, true);
        (!must_renew).then_some(learned.template)
    }

    /// `header` is that of an image that librbd has just created.
    pub fn learn(&self, pool: &Pool, layout: &Layout, header: &Header) {
        let (mut all, key) = (lock(&self.0), key(pool, layout));
        all.retain(|other, learned| *other != key && learned.at.elapsed() < LIFETIME);
        all.extend(
            Template::of(header)
                .map(|template| (key, Learned { template, at: Instant::now(), is_being_renewed: false })),
        );
    }
}
