//! What librbd has made of each layout in each pool, so that the next images can do without it.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::ceph::{Defaults, Header, Layout, Pool, Template};
use crate::id::{ClusterId, Namespace, PoolNumber};

type Key = (ClusterId, PoolNumber, Namespace, Layout);

struct Learned {
    template: Template,
    /// It holds only under these.
    defaults: Defaults,
    /// The monitors of a clusterID may come to be another cluster's.
    client: u64,
}

#[derive(Default)]
pub struct Templates(Mutex<HashMap<Key, Learned>>);

fn key(pool: &Pool, layout: &Layout) -> Key {
    (pool.cluster().id().clone(), pool.number(), pool.namespace().clone(), layout.clone())
}

impl Templates {
    pub fn get(&self, pool: &Pool, layout: &Layout, defaults: &Defaults) -> Option<Template> {
        let holds =
            |learned: &&Learned| learned.defaults == *defaults && learned.client == pool.cluster().client_id().0;
        self.0.lock().get(&key(pool, layout)).filter(holds).map(|learned| learned.template)
    }

    /// `header` is that of an image that librbd has just created, with `defaults` read before that.
    pub fn learn(&self, pool: &Pool, layout: &Layout, defaults: Defaults, header: &Header) {
        if let Some(template) = Template::of(header)
            && pool.defaults().is_ok_and(|now| now == defaults)
        {
            self.0
                .lock()
                .insert(key(pool, layout), Learned { template, defaults, client: pool.cluster().client_id().0 });
        }
    }
}
