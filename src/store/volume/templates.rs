//! Caches the settings that librbd has chosen for each image layout in each pool, so that later images can be created
//! without librbd.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::ceph::{Defaults, Header, Layout, Pool, Template};
use crate::id::{ClusterId, Namespace, PoolNumber};

type Key = (ClusterId, PoolNumber, Namespace, Layout);

struct Learned {
    template: Template,
    /// The template is valid only while the client and the pool have these defaults.
    defaults: Defaults,
    /// The Ceph client that created the image. After a new connection, the same clusterID may lead to another cluster.
    client: u64,
}

#[derive(Default)]
pub struct Templates(Mutex<HashMap<Key, Learned>>);

fn key(pool: &Pool, layout: &Layout) -> Key {
    (pool.cluster().id().clone(), pool.number(), pool.namespace().clone(), layout.clone())
}

impl Templates {
    /// Returns the cached template, if it is still valid.
    pub fn get(&self, pool: &Pool, layout: &Layout, defaults: &Defaults) -> Option<Template> {
        let templates = self.0.lock();
        let learned = templates.get(&key(pool, layout))?;
        if learned.defaults != *defaults || learned.client != pool.cluster().client_id().0 {
            return None;
        }
        Some(learned.template)
    }

    /// Caches a template. `header` belongs to an image that librbd has just created, and `defaults` were read before
    /// that image was created.
    pub fn learn(&self, pool: &Pool, layout: &Layout, defaults: Defaults, header: &Header) {
        if let Some(template) = Template::of(header)
            && pool.defaults().is_ok_and(|now| now == defaults)
        {
            let learned = Learned { template, defaults, client: pool.cluster().client_id().0 };
            self.0.lock().insert(key(pool, layout), learned);
        }
    }
}
