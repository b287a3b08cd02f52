//! The benchmarks that need a node plugin.

use crate::Result;
use crate::contender::{Contender, Source, TIB, VOLUME_BYTES, Volume};
use crate::figures::Figure;
use crate::guest::{Guest, Order, Task};
use crate::meter::{Meter, Turn};
use crate::session::{Plan, Session};
use crate::timing::{Timing, timed};
use crate::works::new_volumes;

/// Stages and unstages one volume `calls` times. The first run formats the volume, so that run must be a warm-up.
pub fn stage(meter: &Meter, guest: &Guest, contender: &Contender, calls: usize) -> Result<Turn> {
    let volume = match contender.formatted.get() {
        Some(volume) => volume,
        None => {
            let volume = contender.provisioner.create(Source::Blank)?;
            contender.formatted.get_or_init(|| volume)
        }
    };
    in_guest(meter, guest, contender, Task::StageEach, || Ok((vec![volume.clone(); calls], 0.0)))
}

/// Stages `calls` new volumes at the same time, which also formats them all at the same time.
pub fn stage_burst(meter: &Meter, guest: &Guest, contender: &Contender, calls: usize) -> Result<Turn> {
    let volumes = new_volumes(&*contender.provisioner, calls)?;
    in_guest(meter, guest, contender, Task::StageAll, || Ok((volumes, 0.0)))
}

/// Measures the time from CreateVolume to a mounted filesystem. A second run goes on to the end of the lazy
/// initialisation, to count all bytes that are written.
pub fn mounts(session: &Session<'_>, drivers: &[&Contender]) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (size, bytes) in [("1 GiB", VOLUME_BYTES), ("1 TiB", TIB)] {
        for (work, plan, task) in
            [("mount", Plan::Rounds(1, 1), Task::Mount), ("initialise", Plan::Once(1, 1), Task::Initialise)]
        {
            figures.extend(session.take_turns_in_guest(
                &format!("{work} {size}"),
                drivers,
                plan,
                |meter, guest, driver, _| {
                    in_guest(meter, guest, driver, task, || {
                        let (volume, milliseconds) = timed(|| driver.provisioner.create(Source::Shaped(bytes, &[])));
                        Ok((vec![volume?], milliseconds))
                    })
                },
            )?);
        }
    }
    Ok(figures)
}

pub fn io(session: &Session<'_>, drivers: &[&Contender]) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (path, parameter) in
        [("krbd", ("mounter", "rbd")), ("rbd-nbd", ("mounter", "rbd-nbd")), ("LUKS", ("encrypted", "true"))]
    {
        let turn = |meter: &Meter, guest: &Guest, driver: &Contender, calls| {
            let volume = driver.provisioner.create(Source::Shaped(VOLUME_BYTES, &[parameter]))?;
            in_guest(meter, guest, driver, Task::Fio(calls), || Ok((vec![volume], 0.0)))
        };
        for driver in drivers {
            match session.take_turns_in_guest(&format!("io through {path}"), &[driver], Plan::Once(5, 2), turn) {
                Ok(measured) => figures.extend(measured),
                Err(error) if driver.name != drivers[0].name => eprintln!("SKIPPED: {error}"),
                Err(error) => return Err(error),
            }
        }
    }
    Ok(figures)
}

/// Has the agent carry out the task. `volumes` returns the volumes, and the milliseconds to add to the result for their
/// creation.
fn in_guest(
    meter: &Meter,
    guest: &Guest,
    contender: &Contender,
    task: Task,
    volumes: impl FnOnce() -> Result<(Vec<Volume>, f64)>,
) -> Result<Turn> {
    let (node, mut usage) = (contender.node.clone().ok_or("it has no node plugin")?, None);
    let turn = meter.measure(None, || {
        let (volumes, creation_ms) = volumes()?;
        let timing;
        (timing, usage) = guest.carry_out(&Order { node, volumes, task })?;
        let latencies_ms = timing.latencies_ms.iter().map(|latency| latency + creation_ms).collect();
        Ok(Timing { latencies_ms, seconds: timing.seconds + creation_ms / 1e3, ..timing })
    })?;
    Ok(Turn { usage, ..turn })
}
