//! The bus's behaviour, told as stories on a simulated disk and clock.

mod artifacts;
mod commits;
mod contexts;
mod control;
mod crashes;
mod damage;
mod dead_letters;
mod delivery;
mod isolation;
mod outages;
mod overload;
mod requests;
mod retries;
mod routing;
mod scopes;
mod signals;
mod steps;
mod storage;
mod watching;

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
        *status
    }

    /// The message's `nth` child.
    fn child(&mut self, id: &str, nth: usize) -> Report {
        let Ok(Reply::Page(page)) =
            self.rig.call(Command::List { select: Default::default(), after: Default::default() })
        else {
            panic!()
        };
        page.reports
            .into_iter()
            .filter(|report| report.message.parent_id.as_deref() == Some(id))
            .nth(nth)
            .unwrap()
    }

    /// `option` is empty, or one `name=value`.
    fn put_artifact(&mut self, name: &str, content: &[u8], option: &str) {
        let token = self
            .say(&format!("put_part data={}", serde_json::json!(crate::Data(content.into()))))
            .remove(0);
        let artifact: serde_json::Map<_, _> = [("name", name)]
            .into_iter()
            .chain(option.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let stored = self.say(&format!(
            "put_artifact artifact={} parts=[{token}]",
            serde_json::Value::from(artifact)
        ));
        assert!(stored[0].contains("version"), "{stored:?}");
    }

    /// How often the bus's files hold this text.
    fn copies_of(&self, text: &str) -> usize {
        let disk = &self.rig.disk;
        let paths = disk
            .list("log")
            .unwrap()
            .into_iter()
            .map(|name| format!("log/{name}"))
            .chain(disk.list("").unwrap());
        paths
            .map(|path| memchr::memmem::find_iter(&read(disk, &path), text.as_bytes()).count())
            .sum()
    }
}
