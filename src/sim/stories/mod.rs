//! The bus's behaviour, told as stories on a simulated disk and clock.

mod contexts;
mod crashes;
mod damage;
mod dead_letters;
mod delivery;
mod outages;
mod requests;
mod retries;
mod storage;

use super::script::{Script, check};
use crate::disk::Disk;
use crate::message::{Command, DeadLetter, Reply, Report, Status};

fn read(disk: &dyn Disk, path: &str) -> Vec<u8> {
    let file = disk.open(path).unwrap();
    let mut bytes = vec![0; file.size().unwrap() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

impl Script {
    fn report(&mut self, id: &str) -> Report {
        let Ok(Reply::Report(report)) = self.rig.call(Command::Show { id: id.into() }) else {
            panic!("no {id}")
        };
        *report
    }

    fn letter(&mut self, id: &str) -> DeadLetter {
        let Ok(Reply::DeadLetter(letter)) = self.rig.call(Command::DeadLetter { id: id.into() })
        else {
            panic!("no {id}")
        };
        *letter
    }

    fn status(&mut self) -> Status {
        let Ok(Reply::Status(status)) = self.rig.call(Command::Status {}) else {
            panic!("no status")
        };
        status
    }
}
