//! Caches the settings that librbd has chosen for each image layout in each pool, so that later images can be created
//! without librbd.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::ceph::{ImageHeader, ImageTemplate, Layout, LayoutDefaults, Pool};
use crate::id::{ClusterId, Namespace, PoolNumber};

type Key = (ClusterId, PoolNumber, Namespace, Layout);

struct Learned {
    template: ImageTemplate,
    /// The template is valid only while the client and the pool have these defaults.
    defaults: LayoutDefaults,
    /// The Ceph client that created the image. After a new connection, the same clusterID may lead to another cluster.
    client: u64,
}

#[derive(Default)]
pub struct TemplateCache(Mutex<HashMap<Key, Learned>>);

fn key(pool: &Pool, layout: &Layout) -> Key {
    (pool.cluster().id().clone(), pool.number(), pool.namespace().clone(), layout.clone())
}

impl TemplateCache {
    /// Returns the cached template, if it is still valid.
    pub fn get(&self, pool: &Pool, layout: &Layout, defaults: &LayoutDefaults) -> Option<ImageTemplate> {
        let templates = self.0.lock();
        let learned = templates.get(&key(pool, layout))?;
        if learned.defaults != *defaults || learned.client != pool.cluster().client_id().0 {
            return None;
        }
        Some(learned.template)
    }

    /// Caches a template. `header` belongs to an image that librbd has just created, and `defaults` were read before
    /// that image was created.
    pub fn learn(&self, pool: &Pool, layout: &Layout, defaults: LayoutDefaults, header: &ImageHeader) {
        if let Some(template) = ImageTemplate::of(header)
            && pool.defaults().is_ok_and(|now| now == defaults)
        {
            let learned = Learned { template, defaults, client: pool.cluster().client_id().0 };
            self.0.lock().insert(key(pool, layout), learned);
        }
    }
}
