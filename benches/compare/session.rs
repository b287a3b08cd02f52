//! Connects to the contenders, and runs each benchmark on them in alternation.

use std::cell::{Cell, OnceCell};
use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use crate::bare::{self, Bare};
use crate::contender::{Contender, Features, NodeAccess, Strings};
use crate::csi::{Connection, Controller};
use crate::figures::Figure;
use crate::flags::{Endpoint, Flags, Work};
use crate::guest::Guest;
use crate::librbd::Cluster;
use crate::meter::{Meter, Turn};
use crate::osd::Osd;
use crate::process::Process;
use crate::{Result, blocks, crowd, load, node_works, scale, works};

const BOTH: [Features; 2] = [Features::Layering, Features::All];

pub struct Session<'a> {
    pub flags: &'a Flags,
    pub meter: Meter,
    guest: Option<Guest>,
    admin: Arc<Cluster>,
}

/// How often a benchmark runs. The two numbers are the calls in one run, without and with `--quick`.
#[derive(Clone, Copy)]
pub enum Plan {
    /// One call to warm up, and then one run in each round.
    Rounds(usize, usize),
    /// A single run, for a benchmark that takes long.
    Once(usize, usize),
}

impl<'a> Session<'a> {
    pub fn open(flags: &'a Flags) -> Result<Self> {
        let admin = Cluster::connect(&flags.ceph_conf, "admin")?;
        let meter = Meter {
            osd: Osd { socket: flags.osd_socket.clone() },
            is_tracing: flags.trace,
            own_client: admin.client_id(),
            own_operations: Cell::default(),
        };
        // Wait for the guest now, because a guest that is still booting would take a core from the first benchmark.
        let guest = flags.agent.map(Guest::wait_for).transpose()?;
        let is_known = |name: &&String| *name == bare::NAME || flags.endpoint.iter().any(|known| known.name == **name);
        match flags.only.iter().find(|name| !is_known(name)) {
            Some(name) => Err(format!("there is no contender {name}").into()),
            None => Ok(Self { flags, meter, guest, admin }),
        }
    }

    fn contenders(&self, features: Features) -> Result<Vec<Contender>> {
        let is_wanted = |name: &str| self.flags.only.is_empty() || self.flags.only.iter().any(|wanted| wanted == name);
        let endpoints = self.flags.endpoint.iter().filter(|endpoint| is_wanted(&endpoint.name));
        let drivers = endpoints.map(|endpoint| self.driver(endpoint, &endpoint.name, features));
        drivers.chain(is_wanted(bare::NAME).then(|| self.bare_librbd(features))).collect()
    }

    /// Runs one of Ceph's programs as the admin.
    pub fn admin_command(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(program);
        let output = command.arg("--conf").arg(&self.flags.ceph_conf).args(arguments).output()?;
        if !output.status.success() {
            return Err(format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr)).into());
        }
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Connects to a CSI controller. `node` is the name of the agent's endpoint that stages the controller's volumes.
    pub fn driver(&self, endpoint: &Endpoint, node: &str, features: Features) -> Result<Contender> {
        let name = &endpoint.name;
        let key = fs::read_to_string(self.flags.keys.join(name)).map_err(|error| format!("{name}'s key: {error}"))?;
        let secrets =
            [("userID", name.as_str()), ("userKey", key.trim()), ("encryptionPassphrase", "for the benchmark")];
        let secrets = Strings::from(secrets.map(|(key, value)| (key.to_owned(), value.to_owned())));
        Ok(Contender {
            name: name.clone(),
            node: Some(NodeAccess { endpoint: node.to_owned(), secrets: secrets.clone() }),
            provisioner: Box::new(Controller {
                connection: Connection::open(&endpoint.address)?,
                cluster_id: self.flags.cluster_id.clone(),
                pool: name.clone(),
                features,
                secrets,
            }),
            process: endpoint.pid.map(Process),
            pool: self.admin.pool(name)?,
            formatted: OnceCell::new(),
        })
    }

    fn bare_librbd(&self, features: Features) -> Result<Contender> {
        Ok(Contender {
            name: bare::NAME.to_owned(),
            node: None,
            provisioner: Box::new(Bare(
                Cluster::connect(&self.flags.ceph_conf, bare::NAME)?.pool(bare::NAME)?,
                features,
            )),
            process: Some(Process(std::process::id().try_into()?)),
            pool: self.admin.pool(bare::NAME)?,
            formatted: OnceCell::new(),
        })
    }

    pub fn run(&self, work: Work) -> Result<Vec<Figure>> {
        let features: &[Features] = match work {
            Work::Create | Work::CreateBurst | Work::Snapshot | Work::Restore | Work::Clone | Work::CloneBurst => &BOTH,
            Work::Delete | Work::DeleteBurst | Work::Huge => &BOTH,
            Work::Blocks => &[Features::All],
            _ => &[Features::Layering],
        };
        let figures = features.iter().map(|features| self.run_with(work, *features)).collect::<Result<Vec<_>>>()?;
        Ok(figures.into_iter().flatten().collect())
    }

    fn run_with(&self, work: Work, features: Features) -> Result<Vec<Figure>> {
        let contenders = self.contenders(features)?;
        let all = Vec::from_iter(&contenders);
        let drivers = Vec::from_iter(contenders.iter().filter(|contender| contender.node.is_some()));
        let first = drivers.get(..1).unwrap_or_default();
        let turns = |name, among: &[&Contender], plan, turn: works::Work| {
            self.take_turns(&features.label(name), among, plan, turn)
        };
        match work {
            Work::Create => turns("create", &all, Plan::Rounds(40, 10), works::create),
            Work::CreateBurst => turns("create-burst", &all, Plan::Rounds(128, 64), works::create_burst),
            Work::Snapshot => turns("snapshot", &all, Plan::Rounds(3, 2), works::snapshot),
            Work::Restore => turns("restore", &all, Plan::Rounds(6, 2), works::restore),
            Work::Clone => turns("clone", &all, Plan::Rounds(2, 1), works::clone),
            Work::Delete => turns("delete", &all, Plan::Rounds(12, 3), works::delete),
            Work::DeleteBurst => turns("delete-burst", &all, Plan::Rounds(192, 16), works::delete_burst),
            Work::SnapshotBurst => turns("snapshot-burst", &all, Plan::Rounds(64, 16), works::snapshot_burst),
            Work::CloneBurst => turns("clone-burst", &drivers, Plan::Rounds(16, 8), works::clone_burst),
            Work::CloneFlood => {
                let mut figures = turns("clone-flood", first, Plan::Rounds(200, 50), works::clone_burst)?;
                figures.extend(turns(
                    "create beside clone-flood",
                    first,
                    Plan::Once(200, 50),
                    load::create_beside_clones,
                )?);
                Ok(figures)
            }
            Work::Huge => {
                let mut figures = turns("free 100 TiB", first, Plan::Rounds(1, 1), load::free_huge)?;
                figures.extend(turns("free beside 100 TiB", first, Plan::Rounds(1, 1), load::free_beside_huge)?);
                Ok(figures)
            }
            Work::Blocks => blocks::run(self, &drivers),
            Work::Stage => self.take_turns_in_guest("stage", &all, Plan::Rounds(2, 1), node_works::stage),
            Work::StageBurst => {
                self.take_turns_in_guest("stage-burst", first, Plan::Once(50, 10), node_works::stage_burst)
            }
            Work::Mount => node_works::mounts(self, &drivers),
            Work::Io => node_works::io(self, &drivers),
            Work::Trash => load::deletes_beside_trash(self, first),
            Work::Scale => scale::run(self),
            Work::Clusters => crowd::run(self),
        }
    }

    pub fn take_turns(
        &self,
        work: &str,
        contenders: &[&Contender],
        plan: Plan,
        turn: impl Fn(&Meter, &Contender, usize) -> Result<Turn>,
    ) -> Result<Vec<Figure>> {
        let start = Instant::now();
        let turn = |contender: &Contender, calls| {
            turn(&self.meter, contender, calls).map_err(|error| format!("{work}, {}: {error}", contender.name))
        };
        let (rounds, calls) = match plan {
            Plan::Once(full, quick) => (1, self.flags.calls(full, quick)),
            Plan::Rounds(full, quick) => {
                contenders.iter().try_for_each(|contender| turn(contender, 1).map(drop))?;
                (self.flags.rounds(), self.flags.calls(full, quick))
            }
        };
        let mut turns: Vec<Vec<Turn>> = contenders.iter().map(|_| Vec::new()).collect();
        for round in 0..rounds {
            // Each round starts with another contender, so that no contender always runs at the same position.
            for index in (0..contenders.len()).map(|place| (round + place) % contenders.len()) {
                let taken = turn(contenders[index], calls)?;
                if self.flags.trace {
                    print_trace(work, contenders[index], &taken);
                }
                turns[index].push(taken);
            }
        }
        eprintln!("{work} took {:.0} s", start.elapsed().as_secs_f64());
        Ok(contenders.iter().zip(turns).map(|(contender, turns)| Figure::of(work, &contender.name, &turns)).collect())
    }

    pub fn take_turns_in_guest(
        &self,
        work: &str,
        contenders: &[&Contender],
        plan: Plan,
        turn: impl Fn(&Meter, &Guest, &Contender, usize) -> Result<Turn>,
    ) -> Result<Vec<Figure>> {
        let Some(guest) = &self.guest else {
            eprintln!("{work} is SKIPPED: there is no guest");
            return Ok(Vec::new());
        };
        let drivers: Vec<_> = contenders.iter().copied().filter(|contender| contender.node.is_some()).collect();
        self.take_turns(work, &drivers, plan, |meter, contender, calls| turn(meter, guest, contender, calls))
    }
}

fn print_trace(work: &str, contender: &Contender, turn: &Turn) {
    let (received, succeeded) = (turn.operations.received, turn.operations.succeeded);
    println!("\n{work}, {}: {received} OSD operations, of which {succeeded} succeeded", contender.name);
    // A purge or a scan makes the same operation on each data object of an image, so only the first of them is printed.
    let is_on_data = |line: &String| line.contains(" rbd_data.");
    for run in turn.trace.chunk_by(|one, next| is_on_data(one) && is_on_data(next)) {
        println!("  {}", run[0]);
        if run.len() > 1 {
            println!("  and {} more on data objects", run.len() - 1);
        }
    }
}
