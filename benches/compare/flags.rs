//! The command line of the benchmark.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, Parser, ValueEnum};

#[derive(Parser)]
pub enum Role {
    /// Measure, and write the report
    Measure(Box<Flags>),
    /// Stage volumes on this machine, as `measure --agent` orders
    Agent {
        #[arg(long, value_name = "IP:PORT")]
        listen: SocketAddr,
        /// A node plugin, under the name of its controller
        #[arg(long, value_name = "NAME=unix://PATH[,PID]")]
        endpoint: Vec<Endpoint>,
    },
}

#[derive(Args)]
pub struct Flags {
    /// All of them, if none is named
    #[arg(value_name = "WORK")]
    works: Vec<Work>,
    /// Fewer rounds, calls and volumes
    #[arg(long)]
    pub quick: bool,
    /// List the OSD operations of one call of each work, instead of measuring
    #[arg(long, conflicts_with_all = ["rounds", "calls"])]
    pub trace: bool,
    /// Turns that each contender gets at each work
    #[arg(long)]
    rounds: Option<NonZeroUsize>,
    /// Calls in a turn
    #[arg(long)]
    calls: Option<NonZeroUsize>,
    /// The two numbers of volumes that `scale` compares
    #[arg(long, value_name = "SMALL,LARGE", value_parser = two_sizes)]
    sizes: Option<[usize; 2]>,
    /// Leave out the other contenders
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    pub only: Vec<String>,
    /// The folder for performance.json and performance.svg
    #[arg(long, value_name = "DIR")]
    pub output: PathBuf,

    /// A controller. NAME is also its pool and its Ceph user. With PID, its CPU and memory are measured.
    #[arg(long, value_name = "NAME=unix://PATH[,PID]")]
    pub endpoint: Vec<Endpoint>,
    /// For `scale`: two more controllers of the first endpoint's driver, with empty pools
    #[arg(long, value_name = "NAME=unix://PATH[,PID]")]
    pub scale_endpoint: Vec<Endpoint>,
    /// For `clusters`: one more, with credentials for the clusterIDs c0 to c49
    #[arg(long, value_name = "NAME=unix://PATH[,PID]", requires = "crowd_config")]
    pub crowd_endpoint: Option<Endpoint>,
    /// Its config, which is written here
    #[arg(long, value_name = "FILE")]
    pub crowd_config: Option<PathBuf>,
    /// Where `agent` listens. Without it nothing is staged.
    #[arg(long, value_name = "IP:PORT")]
    pub agent: Option<SocketAddr>,
    /// The clusterID in the drivers' config
    #[arg(long)]
    pub cluster_id: String,
    /// A ceph.conf whose keyring has the admin and the user `librbd`
    #[arg(long, value_name = "FILE")]
    pub ceph_conf: PathBuf,
    /// A folder with each endpoint's key, in the file NAME
    #[arg(long, value_name = "DIR")]
    pub keys: PathBuf,
    /// The admin socket of the cluster's only OSD
    #[arg(long, value_name = "PATH")]
    pub osd_socket: PathBuf,
    /// Something to record with the figures, such as a version
    #[arg(long, value_name = "LABEL=TEXT", value_parser = labelled)]
    pub note: Vec<(String, String)>,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd, ValueEnum)]
pub enum Work {
    Create,
    CreateBurst,
    Snapshot,
    Restore,
    Clone,
    Delete,
    DeleteBurst,
    SnapshotBurst,
    CloneBurst,
    CloneFlood,
    Huge,
    Blocks,
    Stage,
    StageBurst,
    Mount,
    Io,
    Trash,
    Scale,
    Clusters,
}

#[derive(Clone)]
pub struct Endpoint {
    pub name: String,
    pub address: String,
    pub pid: Option<i32>,
}

impl Flags {
    pub fn works(&self) -> Vec<Work> {
        let is_wanted = |work: &Work| self.works.is_empty() || self.works.contains(work);
        Work::value_variants().iter().copied().filter(is_wanted).collect()
    }

    pub fn rounds(&self) -> usize {
        self.choose(self.rounds, 3, 2)
    }

    pub fn calls(&self, full: usize, quick: usize) -> usize {
        self.choose(self.calls, full, quick)
    }

    pub fn sizes(&self) -> [usize; 2] {
        self.sizes.unwrap_or(if self.quick { [1000, 10_000] } else { [10_000, 100_000] })
    }

    fn choose(&self, given: Option<NonZeroUsize>, full: usize, quick: usize) -> usize {
        match given {
            Some(given) => given.get(),
            None if self.trace => 1,
            None if self.quick => quick,
            None => full,
        }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, rest) = labelled(text)?;
        let (address, pid) = rest.split_once(',').map_or((rest.as_str(), None), |(address, pid)| (address, Some(pid)));
        let pid = pid.map(str::parse).transpose().map_err(|_| "the PID must be a number")?;
        Ok(Self { name, address: address.to_owned(), pid })
    }
}

fn labelled(text: &str) -> Result<(String, String), String> {
    let (label, value) = text.split_once('=').ok_or("it has no `=`")?;
    Ok((label.to_owned(), value.to_owned()))
}

fn two_sizes(text: &str) -> Result<[usize; 2], &'static str> {
    let sizes = text.split_once(',').and_then(|(small, large)| Some([small.parse().ok()?, large.parse().ok()?]));
    sizes.filter(|&[small, large]| 0 < small && small < large).ok_or("it takes two numbers, the smaller first")
}
