//! Gathers the contenders, and lets them take turns.

use std::cell::{Cell, OnceCell};
use std::fs;
use std::sync::Arc;
use std::time::Instant;

use crate::bare::{self, Bare};
use crate::contender::{Contender, NodeAccess, Strings};
use crate::csi::{Connection, Controller};
use crate::figures::Figure;
use crate::flags::{Endpoint, Flags, Work};
use crate::guest::Guest;
use crate::librbd::Cluster;
use crate::meter::{Meter, Turn};
use crate::osd::Osd;
use crate::process::Process;
use crate::{Result, scale, works};

pub struct Session<'a> {
    pub flags: &'a Flags,
    pub meter: Meter,
    guest: Option<Guest>,
    admin: Arc<Cluster>,
    contenders: Vec<Contender>,
}

/// With the calls in a turn: in a full run, and in a quick one.
#[derive(Clone, Copy)]
pub enum Plan {
    /// A call to warm up, and then all rounds.
    Rounds(usize, usize),
    /// One turn, for what takes long.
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
        // A guest that is still booting would take a core from the first work.
        let guest = flags.agent.map(Guest::wait_for).transpose()?;
        let mut session = Self { flags, meter, guest, admin, contenders: Vec::new() };

        let is_wanted = |name: &str| flags.only.is_empty() || flags.only.iter().any(|wanted| wanted == name);
        for endpoint in flags.endpoint.iter().filter(|endpoint| is_wanted(&endpoint.name)) {
            session.contenders.push(session.driver(endpoint, &endpoint.name)?);
        }
        if is_wanted(bare::NAME) {
            session.contenders.push(session.bare_librbd()?);
        }
        match flags.only.iter().find(|name| session.contenders.iter().all(|contender| contender.name != **name)) {
            Some(name) => Err(format!("there is no contender {name}").into()),
            None => Ok(session),
        }
    }

    /// `node` is the name of the agent's endpoint that stages its volumes.
    pub fn driver(&self, endpoint: &Endpoint, node: &str) -> Result<Contender> {
        let name = &endpoint.name;
        let key = fs::read_to_string(self.flags.keys.join(name)).map_err(|error| format!("{name}'s key: {error}"))?;
        let secrets = Strings::from([("userID".into(), name.clone()), ("userKey".into(), key.trim().to_owned())]);
        Ok(Contender {
            name: name.clone(),
            node: Some(NodeAccess { endpoint: node.to_owned(), secrets: secrets.clone() }),
            provisioner: Box::new(Controller {
                connection: Connection::open(&endpoint.address)?,
                cluster_id: self.flags.cluster_id.clone(),
                pool: name.clone(),
                secrets,
            }),
            process: endpoint.pid.map(Process),
            pool: self.admin.pool(name)?,
            formatted: OnceCell::new(),
        })
    }

    fn bare_librbd(&self) -> Result<Contender> {
        Ok(Contender {
            name: bare::NAME.to_owned(),
            node: None,
            provisioner: Box::new(Bare(Cluster::connect(&self.flags.ceph_conf, bare::NAME)?.pool(bare::NAME)?)),
            process: Some(Process(std::process::id().try_into()?)),
            pool: self.admin.pool(bare::NAME)?,
            formatted: OnceCell::new(),
        })
    }

    pub fn run(&self, work: Work) -> Result<Vec<Figure>> {
        let all: Vec<&Contender> = self.contenders.iter().collect();
        match work {
            Work::Create => self.take_turns("create", &all, Plan::Rounds(20, 10), works::create),
            Work::CreateBurst => self.take_turns("create-burst", &all, Plan::Rounds(128, 64), works::create_burst),
            Work::Snapshot => self.take_turns("snapshot", &all, Plan::Rounds(6, 2), works::snapshot),
            Work::Restore => self.take_turns("restore", &all, Plan::Rounds(6, 2), works::restore),
            Work::Clone => self.take_turns("clone", &all, Plan::Rounds(4, 2), works::clone),
            Work::Delete => self.take_turns("delete", &all, Plan::Rounds(8, 3), works::delete),
            Work::DeleteBurst => self.take_turns("delete-burst", &all, Plan::Rounds(96, 16), works::delete_burst),
            Work::Stage => self.take_turns_in_guest("stage", &all, Plan::Rounds(2, 1), works::stage),
            Work::StageBurst => {
                let first = all.get(..1).unwrap_or_default();
                self.take_turns_in_guest("stage-burst", first, Plan::Once(50, 10), works::stage_burst)
            }
            Work::Scale => scale::run(self),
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
            // Each round starts with another contender, so that none always has the same place.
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
    // A purge or a scan does the same to each of an image's data objects.
    let is_on_data = |line: &String| line.contains(" rbd_data.");
    for run in turn.trace.chunk_by(|one, next| is_on_data(one) && is_on_data(next)) {
        println!("  {}", run[0]);
        if run.len() > 1 {
            println!("  and {} more on data objects", run.len() - 1);
        }
    }
}
