//! Measures how much other work, a huge volume or a full trash slows down an ordinary call.

use std::thread::{self, sleep};
use std::time::Duration;

use crate::contender::{Contender, Features, Source, TIB, VOLUME_BYTES, Volume, new_name};
use crate::figures::Figure;
use crate::meter::{Meter, Turn};
use crate::session::{Plan, Session};
use crate::timing::{Timing, timed};
use crate::{Result, space, works};

const PAUSE: Duration = Duration::from_millis(100);
const FOREIGN_ENTRIES: usize = 2000;

pub fn create_beside_clones(meter: &Meter, contender: &Contender, clones: usize) -> Result<Turn> {
    let provisioner = &*contender.provisioner;
    let golden = provisioner.create(Source::Blank)?;
    let flood = || Timing::of(&vec![(); clones], clones, |()| provisioner.create(Source::Volume(&golden)));
    meter.measure(contender.process, || {
        thread::scope(|scope| {
            let (flood, mut timing) = (scope.spawn(flood), Timing::default());
            while !flood.is_finished() {
                timing.add(timed(|| provisioner.create(Source::Blank)))?;
                sleep(PAUSE);
            }
            flood.join().map_err(|_| "the clones have panicked")?.map(|_| timing)
        })
    })
}

/// Creates a volume with some data in it. Returns the volume and the names of its objects.
fn volume_with_data(contender: &Contender, bytes: u64) -> Result<(Volume, [String; 3])> {
    let volume = contender.provisioner.create(Source::Shaped(bytes, &[]))?;
    let name = volume.image_name()?;
    let objects = space::write_some_data(&contender.pool, name, &contender.pool.image_id(name)?)?;
    Ok((volume, objects))
}

fn free(meter: &Meter, contender: &Contender, (volume, objects): &(Volume, [String; 3])) -> Result<Timing> {
    let mut timing = Timing::default();
    let delete = || contender.provisioner.delete(volume);
    timing.add(timed(|| delete().and_then(|()| space::wait_until_gone(meter, &contender.pool, objects))))?;
    Ok(timing)
}

pub fn free_huge(meter: &Meter, contender: &Contender, _: usize) -> Result<Turn> {
    let huge = volume_with_data(contender, 100 * TIB)?;
    meter.measure(contender.process, || free(meter, contender, &huge))
}

pub fn free_beside_huge(meter: &Meter, contender: &Contender, _: usize) -> Result<Turn> {
    let (huge, small) = (volume_with_data(contender, 100 * TIB)?, volume_with_data(contender, VOLUME_BYTES)?);
    meter.measure(contender.process, || {
        contender.provisioner.delete(&huge.0)?;
        free(meter, contender, &small)
    })
}

/// Measures deletes with an empty trash and with a full trash. The foreign entries stay in the trash, so this must run
/// after the benchmarks that wait for an empty trash in the same pool.
pub fn deletes_beside_trash(session: &Session<'_>, contenders: &[&Contender]) -> Result<Vec<Figure>> {
    let delete = |meter: &Meter, contender: &Contender, calls| {
        let volumes = works::new_volumes(&*contender.provisioner, calls)?;
        meter.measure(contender.process, || {
            let mut timing = Timing::default();
            for volume in &volumes {
                timing.add(timed(|| contender.provisioner.delete(volume)))?;
                meter.osd.settled_operations()?;
            }
            Ok(timing)
        })
    };
    let mut figures = session.take_turns("delete, empty trash", contenders, Plan::Rounds(12, 3), delete)?;
    for Contender { pool, .. } in contenders {
        let names = Vec::from_iter((0..FOREIGN_ENTRIES).map(|_| new_name("foreign")));
        Timing::of(&names, works::BURST_CALLERS, |name| {
            pool.create(name, VOLUME_BYTES, Features::Layering.bits()).and_then(|()| pool.move_to_trash(name))
        })?;
    }
    let work = format!("delete, {FOREIGN_ENTRIES} in the trash");
    figures.extend(session.take_turns(&work, contenders, Plan::Rounds(12, 3), delete)?);
    Ok(figures)
}
