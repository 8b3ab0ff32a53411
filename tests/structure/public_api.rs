//! Keeps a snapshot of each library's public items, so that a change to them shows in review.
//!
//! The lint `unreachable_pub` ensures that an item is `pub` only if other crates can reach it. The
//! root crate's snapshot has the re-exports, which say what programs can name.

use std::fs;

use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, ImplItem, Item, Visibility};

use crate::{CRATES, is_test_only, module_path, rust_files, source_folder};

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

/// Returns the name of the type that an `impl` block is for.
fn implementor(block: &syn::ItemImpl) -> Option<String> {
    let syn::Type::Path(path) = &*block.self_ty else {
        return None;
    };
    Some(path.path.segments.last()?.ident.to_string())
}

/// Removes all but the declarations of public items.
struct Declarations {
    /// The names of the file's types and traits that are not public.
    private_names: Vec<String>,
}

impl Declarations {
    fn keeps(&self, item: &Item) -> bool {
        match item {
            Item::Const(item) => is_public(&item.vis),
            Item::Enum(item) => is_public(&item.vis),
            Item::Fn(item) => is_public(&item.vis),
            Item::Mod(item) => is_public(&item.vis) && !is_test_only(&item.attrs),
            Item::Struct(item) => is_public(&item.vis),
            Item::Trait(item) => is_public(&item.vis),
            Item::Type(item) => is_public(&item.vis),
            Item::Use(item) => is_public(&item.vis),
            Item::Impl(block) => {
                let is_private =
                    implementor(block).is_some_and(|name| self.private_names.contains(&name));
                let has_public_method = block
                    .items
                    .iter()
                    .any(|item| matches!(item, ImplItem::Fn(method) if is_public(&method.vis)));
                !is_private && (block.trait_.is_some() || has_public_method)
            }
            _ => false,
        }
    }
}

impl VisitMut for Declarations {
    fn visit_file_mut(&mut self, file: &mut syn::File) {
        file.items.retain(|item| self.keeps(item));
        visit_mut::visit_file_mut(self, file);
    }

    fn visit_attributes_mut(&mut self, attributes: &mut Vec<Attribute>) {
        attributes.retain(|attribute| {
            ["cfg", "derive", "non_exhaustive"]
                .iter()
                .any(|name| attribute.path().is_ident(name))
        });
    }

    fn visit_item_impl_mut(&mut self, block: &mut syn::ItemImpl) {
        block.items.retain(|item| match item {
            ImplItem::Const(constant) => is_public(&constant.vis),
            ImplItem::Fn(method) => is_public(&method.vis),
            _ => true,
        });
        visit_mut::visit_item_impl_mut(self, block);
    }

    fn visit_item_struct_mut(&mut self, item: &mut syn::ItemStruct) {
        let is_kept = |field: &syn::Field| is_public(&field.vis);
        match &mut item.fields {
            syn::Fields::Named(fields) => {
                fields.named = fields
                    .named
                    .iter()
                    .filter(|field| is_kept(field))
                    .cloned()
                    .collect()
            }
            syn::Fields::Unnamed(fields) => {
                fields.unnamed = fields
                    .unnamed
                    .iter()
                    .filter(|field| is_kept(field))
                    .cloned()
                    .collect();
            }
            syn::Fields::Unit => {}
        }
        visit_mut::visit_item_struct_mut(self, item);
    }

    fn visit_block_mut(&mut self, block: &mut syn::Block) {
        block.stmts.clear();
    }
}

fn private_names(file: &syn::File) -> Vec<String> {
    let names = file.items.iter().filter_map(|item| match item {
        Item::Enum(item) if !is_public(&item.vis) => Some(item.ident.to_string()),
        Item::Struct(item) if !is_public(&item.vis) => Some(item.ident.to_string()),
        _ => None,
    });
    names.collect()
}

#[test]
fn the_public_api_is_as_reviewed() {
    for name in CRATES.into_iter().filter(|&name| name != "cli") {
        let folder = source_folder(name);
        let mut text = String::new();
        for path in rust_files(&folder) {
            let mut file = syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap();
            Declarations {
                private_names: private_names(&file),
            }
            .visit_file_mut(&mut file);
            if !file.items.is_empty() {
                let module = [vec!["crate".to_owned()], module_path(&folder, &path)]
                    .concat()
                    .join("::");
                text += &format!("// {module}\n{}\n", prettyplease::unparse(&file));
            }
        }
        insta::assert_snapshot!(
            if name == "." {
                "panewise".into()
            } else {
                name.replace('/', "-")
            },
            text
        );
    }
}
