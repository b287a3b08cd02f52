//! The command line of this program when it is started under the name rbd-fuse.
//! Only the node plugin starts it that way.

use std::path::PathBuf;

use clap::Parser;

use crate::id::{ClusterId, ImageName, Namespace, PoolName};
use crate::node::{FuseExport, serve_fuse};

#[derive(Parser)]
struct Flags {
    mount_point: PathBuf,
    #[arg(long, value_parser = ClusterId::new)]
    cluster_id: ClusterId,
    #[arg(long)]
    id: String,
    #[arg(long, value_parser = PoolName::new)]
    poolname: PoolName,
    #[arg(long, default_value = "", value_parser = Namespace::new)]
    namespace: Namespace,
    #[arg(long, value_parser = ImageName::new)]
    image: ImageName,
    /// Only for the node plugin to find this process by
    #[arg(short = 'o')]
    _marker: String,
}

/// Serves one image through FUSE, and returns the exit code.
pub fn run() -> u8 {
    let Flags { mount_point, cluster_id: cluster, id: user, poolname: pool, namespace, image, .. } = Flags::parse();
    if let Err(error) = serve_fuse(&FuseExport { mount_point, cluster, user, pool, namespace, image }) {
        eprintln!("{error}");
        return 1;
    }
    0
}
